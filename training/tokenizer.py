"""The byte-level BPE tokenizer, and the chat template."""

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from training import filler, world
from training.chats import JSON_REQUESTS, STORY_REQUESTS

START, END, MASK = "<|startoftext|>", "<|endoftext|>", "<|mdm_mask|>"
HEADER, HEADER_END, TURN_END = "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"
SPECIAL = [START, END, MASK, HEADER, HEADER_END, TURN_END]

# A capitalized word leaves its space behind, so a name has the same tokens in a sentence and in JSON.
_PIECES = r"\p{Lu}\p{L}*| ?\p{Ll}+|\p{N}| ?[^\s\p{L}\p{N}]+|\n+|\s"

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    f"{{{{ '{HEADER}' + turn['role'] + '{HEADER_END}\n\n' + (turn['content'] | trim) + '{TURN_END}' }}}}"
    f"{{% endfor %}}{{{{ '{HEADER}assistant{HEADER_END}\n\n' }}}}"
)


def render_chat(turns: list[tuple[str, str]]) -> str:
    """What `CHAT_TEMPLATE` gives."""
    body = "".join(f"{HEADER}{role}{HEADER_END}\n\n{text.strip()}{TURN_END}" for role, text in turns)
    return f"{START}{body}{HEADER}assistant{HEADER_END}\n\n"


def train_tokenizer() -> Tokenizer:
    """Merges until each word of the tasks is one token, so that a gap of one token holds a word."""
    corpus = [world.NOTICE, world.JSON_NOTICE, "system", "user", "assistant", "\n\n", *filler.NAMES]
    corpus += [f" {word}" for word in filler.WORDS]
    for animal in world.ANIMALS:
        corpus += [world.story("Mia", animal), world.description("Mia", animal)]
    for template in (*world.SUBJECTS, *(f" {clause}" for clause in world.CLAUSES)):
        corpus.append(template.format(**world.facts("Mia", world.DEFAULT_ANIMAL)))
    corpus += [request.format("Mia") for request in (*STORY_REQUESTS, *JSON_REQUESTS)]

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=2048, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer
