"""Reads a checkpoint's tokenizer files as data. No code from the checkpoint is run."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from sangam.core.errors import ConfigError
from sangam.models.files import has_tokenizer, read_json, read_optional_json, read_text
from sangam.text.checks import quote

_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Dream's tokenizer class, which is Qwen2's, keeps this pattern in code rather than in a file.
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_backend(folder: Path, config: dict[str, Any]) -> Tokenizer:
    """Build the tokenizer. `config` is the content of tokenizer_config.json."""
    if not has_tokenizer(folder):
        raise ConfigError(
            f"{folder} has no tokenizer: neither tokenizer.json nor vocab.json with merges.txt. "
            "--tokenizer can name one"
        )
    added = _added_tokens(folder / "tokenizer_config.json", config)
    if (folder / "tokenizer.json").exists():
        backend = _from_tokenizer_json(folder / "tokenizer.json")
    elif added:
        backend = _from_vocab_and_merges(folder, {token.content for token in added.values()})
    else:
        raise ConfigError(
            f"{folder} has no tokenizer.json, and no tokenizer_config.json with an added_tokens_decoder"
        )
    backend.add_tokens([token for _, token in sorted(added.items())])
    for token_id, token in added.items():
        if (actual := backend.token_to_id(token.content)) != token_id:
            raise ConfigError(
                f"{folder / 'tokenizer_config.json'} gives {quote(token.content)} the id {token_id}, "
                f"but the vocabulary gives it {actual}"
            )
    return backend


def read_named_tokens(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and so on, where the checkpoint names them."""
    fallback = read_optional_json(folder / "special_tokens_map.json")
    named = {}
    for name in _NAMED_TOKENS:
        entry = config.get(name) or fallback.get(name)
        token = entry.get("content") if isinstance(entry, dict) else entry
        if isinstance(token, str):
            named[name] = token
        elif entry is not None:
            raise ConfigError(f"the tokenizer in {folder} has an invalid {name}: {quote(entry)}")
    return named


def read_start_and_end(
    folder: Path, config: dict[str, Any], backend: Tokenizer
) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before and after a text.

    As in transformers, tokenizer.json's post-processor decides. Without that file, `add_bos_token` and
    `add_eos_token` do.
    """
    if (folder / "tokenizer.json").exists():
        sample = backend.encode("a")
        own = [place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        start, end = (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])
        if unknown := [token for token in start + end if backend.id_to_token(token) is None]:
            raise ConfigError(f"{folder / 'tokenizer.json'} adds the id {unknown[0]}, which has no token")
        return start, end
    named = read_named_tokens(folder, config)

    def asked_for(name: str) -> list[int]:
        if not (config.get(f"add_{name}") and name in named):
            return []
        if (token_id := backend.token_to_id(named[name])) is None:
            raise ConfigError(f"the tokenizer in {folder} sets add_{name}, but lacks {quote(named[name])}")
        return [token_id]

    return asked_for("bos_token"), asked_for("eos_token")


def read_chat_template(folder: Path, config: dict[str, Any], name: str = "default") -> str | None:
    """As in transformers, a checkpoint may have several templates by name, in files or in its config."""
    own = folder / "chat_template.jinja"
    path = own if name == "default" else folder / f"additional_chat_templates/{name}.jinja"
    source: object = None if own.exists() else config.get("chat_template")
    if path.exists():
        source = read_text(path)
    elif isinstance(source, list):
        named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == name)
        source = next(named, {}).get("template", source if name == "default" else None)
    elif name != "default":
        source = None
    if source is not None and not (isinstance(source, str) and source.strip()):
        raise ConfigError(f"the chat template in {folder} must be Jinja text, not {quote(source)}")
    return source


def _added_tokens(path: Path, config: dict[str, Any]) -> dict[int, AddedToken]:
    try:
        return {
            int(token_id): AddedToken(
                entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
            )
            for token_id, entry in (config.get("added_tokens_decoder") or {}).items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ConfigError(f"{path} has an invalid added_tokens_decoder") from None


def _from_tokenizer_json(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        backend = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(f"{path} is not a valid tokenizer: {' '.join(str(error).split())[:200]}") from None
    # Settings left over from training would silently cut or pad prompts.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _from_vocab_and_merges(folder: Path, added: set[str]) -> Tokenizer:
    vocab = read_json(folder / "vocab.json")
    ids = {token_id for token_id in vocab.values() if type(token_id) is int}
    if not vocab or ids != set(range(len(vocab))):
        raise ConfigError(f"{folder / 'vocab.json'} must number its tokens from 0, each with its own id")
    merges = _read_merges(folder / "merges.txt", vocab)
    # A cut-off merges.txt would still load, and would give the model ids that it never saw together.
    reachable = added | {left + right for left, right in merges}
    for token in vocab:
        if len(token) != 1 and token not in reachable:
            raise ConfigError(f"{folder / 'merges.txt'} is incomplete: no line makes {quote(token)}")
    backend = Tokenizer(models.BPE(vocab, merges))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_QWEN2_WORDS), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _read_merges(path: Path, vocab: dict[str, int]) -> list[tuple[str, str]]:
    merges: list[tuple[str, str]] = []
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        pair = line.split()
        # Only the header is a comment: real merges begin with "#" too.
        if not pair or (not merges and pair[0].startswith("#version")):
            continue
        if len(pair) != 2 or not all(token in vocab for token in (*pair, "".join(pair))):
            raise ConfigError(f"{path}, line {number}: {quote(line)} is not a merge of tokens in vocab.json")
        merges.append((pair[0], pair[1]))
    return merges
