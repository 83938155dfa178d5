"""What the front process knows about a model's tokens, with or without a tokenizer."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

from sangam.core.errors import ConfigError
from sangam.models.checkpoint import Checkpoint
from sangam.models.files import has_tokenizer, read_optional_json
from sangam.models.spec import NO_MASK
from sangam.text.files import read_chat_template
from sangam.text.thoughts import PARSERS, ThoughtForm
from sangam.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vocabulary:
    """A model's tokenizer, if it has one, and the tokens that have a special meaning for it."""

    tokenizer: Tokenizer | None  # dummy weights need none
    size: int  # ids below this may be in a prompt
    token_limit: int  # ids below this have a token, and may be sampled
    stop_ids: tuple[int, ...]
    mask_id: int
    thought_form: ThoughtForm | None = None  # None if a chat's reply is not split
    thinks_unasked: bool = False

    @property
    def mask_text(self) -> str:
        """How a draft shows a masked position. A causal model has no mask, and shows nothing."""
        return self.tokenizer.decode([self.mask_id]) if self.tokenizer and self.mask_id != NO_MASK else ""

    def digest(self) -> str | None:
        """A hash of what the tokens spell, by which two copies of a tokenizer are compared."""
        if self.tokenizer is None:
            return None
        return hashlib.sha256(self.tokenizer.to_bytes(range(self.token_limit), False)).hexdigest()


def load_vocabulary(
    checkpoint: Checkpoint, tokenizer_required: bool = True, reasoning_parser: str = "off"
) -> Vocabulary:
    folder, size = checkpoint.tokenizer_folder, checkpoint.spec.vocab_size
    tokenizer = None
    if tokenizer_required or checkpoint.chat_template or has_tokenizer(folder):
        template = checkpoint.chat_template
        if template is None and checkpoint.merged and checkpoint.tokenizer is None:
            template = _template_in(checkpoint.merged.adapter.folder)  # which may have no vocabulary
        tokenizer = Tokenizer(folder, checkpoint.spec.mask_id, checkpoint.family.template_variables, template)
    token_limit = tokenizer.size if tokenizer else size
    if token_limit > size:
        raise ConfigError(f"the tokenizer in {folder} has {token_limit} tokens, but the model only {size}")
    if max(edit_tokens := checkpoint.spec.edit_tokens or (0,)) >= token_limit:  # which are never sampled
        raise ConfigError(f"the tokenizer in {folder} lacks the edit tokens {edit_tokens} of config.json")
    stop_ids = _stop_ids(checkpoint, tokenizer) if checkpoint.stop_ids is None else checkpoint.stop_ids
    own = checkpoint.family.reasoning_parser or ("think" if checkpoint.spec.edit_tokens else None)  # LLaDA2.2
    form = PARSERS.get(own or "off" if reasoning_parser == "auto" else reasoning_parser)
    # Whoever names a parser for another family knows that the model thinks.
    unasked = checkpoint.family.thinks_unasked or own is None
    return Vocabulary(tokenizer, size, token_limit, stop_ids, checkpoint.spec.mask_id, form, unasked)


def warn_of_adapter_templates(checkpoint: Checkpoint) -> None:
    """As in vLLM, requests for every adapter go through the base's tokenizer and chat template."""
    for name, adapter in checkpoint.adapters.items():
        own = _template_in(adapter.folder)
        if own and own != (checkpoint.chat_template or _template_in(checkpoint.tokenizer_folder)):
            logger.warning(
                "The adapter %s has a chat template of its own, which is not used. --chat-template sets the "
                "one for all requests.",
                name,
            )


def _template_in(folder: Path) -> str | None:
    return read_chat_template(folder, read_optional_json(folder / "tokenizer_config.json"))


def _stop_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """No one file names them all, and some models fill the canvas with their pad token."""
    candidates: list[object] = [*checkpoint.spec.eos_ids]
    for folder in (checkpoint.folder, *([checkpoint.merged.adapter.folder] if checkpoint.merged else [])):
        declared = read_optional_json(folder / "generation_config.json").get("eos_token_id")
        candidates += declared if isinstance(declared, list) else [declared]
    if tokenizer:
        names = ("eos_token",) if checkpoint.spec.mask_id == NO_MASK else ("eos_token", "pad_token")
        named = [token for name, token in tokenizer.named_tokens.items() if name in names]
        candidates += map(tokenizer.token_id, [*named, *checkpoint.family.end_of_turn_tokens])
    valid = {token for token in candidates if type(token) is int and 0 <= token < checkpoint.spec.vocab_size}
    return tuple(sorted(valid - {checkpoint.spec.mask_id}))
