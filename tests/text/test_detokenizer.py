import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle_requests import FOLDERS

from sangam.text.detokenizer import Detokenizer
from sangam.text.tokenizer import Tokenizer

TOKENIZER = Tokenizer(FOLDERS["tiny-llada"])
LIBRARY = tokenizers.Tokenizer.from_file(str(FOLDERS["tiny-llada"] / "tokenizer.json"))


def stream(groups, stop=()):
    """Feed the groups as a reply's updates; return the pieces and the number of tokens used."""
    detokenizer, pieces, total = Detokenizer(TOKENIZER, stop), [], 0
    for number, group in enumerate(groups, start=1):
        text, used = detokenizer.feed(group, last=number == len(groups))
        pieces.append(text)
        total += used
        if detokenizer.stopped:
            break
    return pieces, total


@settings(deadline=None)
@given(st.lists(st.lists(st.integers(0, 511), max_size=6), min_size=1))
def test_pieces_of_any_tokens_join_to_the_whole_text(groups):
    token_ids = [token for group in groups for token in group]
    pieces, used = stream(groups)
    assert "".join(pieces) == LIBRARY.decode(token_ids, skip_special_tokens=True)
    assert used == len(token_ids)


def test_a_character_is_never_split():
    text = "猫と山 🙂🦊 Привет"
    pieces, _ = stream([[token] for token in TOKENIZER.encode(text)])
    assert "" in pieces
    assert "".join(pieces) == text


@settings(deadline=None)
@given(
    st.text("ab the🙂", max_size=30),
    st.lists(st.text("ab the🙂", min_size=1, max_size=3), min_size=1, max_size=3),
    st.integers(1, 5),
)
def test_stop_strings_do_not_depend_on_the_grouping(text, stop, size):
    token_ids = TOKENIZER.encode(text)
    [whole], used = stream([token_ids], stop)
    pieces, used_in_groups = stream([token_ids[n : n + size] for n in range(0, len(token_ids), size)], stop)
    assert ("".join(pieces), used_in_groups) == (whole, used)
    assert not any(string in whole for string in stop)
    if any(string in text for string in stop):
        assert any(text.startswith(whole + string) for string in stop)
        assert not any(string in TOKENIZER.decode(token_ids[: used - 1]) for string in stop)
    else:
        assert whole == text


def test_only_text_that_may_become_a_stop_string_is_held_back():
    groups = [TOKENIZER.encode(text) for text in ("the red", " cat,", " the red")]
    assert stream(groups, ["red fox"])[0] == ["the ", "red cat,", " the red"]
