"""Reads the description of the model that is to be served, with its adapters. Needs no torch."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sangam.core.errors import ConfigError
from sangam.core.settings import MAX_MODEL_LEN, Settings
from sangam.models.config import read_config, spec_from_config
from sangam.models.families import FAMILIES
from sangam.models.family import Family
from sangam.models.files import has_tokenizer, read_template_file
from sangam.models.gemma.loop_defaults import read_loop_defaults
from sangam.models.headers import locate_tensors, same_bytes
from sangam.models.hints import causal_block, decoding_method, find_mask_id
from sangam.models.locations import TokenizerSource, fetch_weights, find_base, find_folder, find_tokenizer
from sangam.models.lora.adapter import Adapter, read_adapter
from sangam.models.lora.draft import find_draft
from sangam.models.lora.sources import base_named_by, find_adapter, holds_adapter, may_be_same_model
from sangam.models.other_keys import unknown_keys
from sangam.models.sharding import shard_of
from sangam.models.spec import ModelSpec

logger = logging.getLogger(__name__)

DEFAULT_MAX_MODEL_LEN = 4096


class MergedAdapter(NamedTuple):
    """The adapter that MODEL names, which is merged into its base at load."""

    adapter: Adapter
    base: str  # a folder or hub id
    base_spec: ModelSpec


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    spec: ModelSpec
    max_model_len: int
    commit: str | None = None  # of a model from the hub
    stop_ids: tuple[int, ...] | None = None  # a worker is told them; otherwise the files decide
    tokenizer: TokenizerSource | None = None  # of --tokenizer
    chat_template: str | None = None  # the text of --chat-template
    merged: MergedAdapter | None = None  # `folder` and `commit` are then those of its base
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # of --lora-modules, by name
    draft: Adapter | None = None  # the model's own, for the draft passes of self-speculation
    loop_defaults: Mapping[str, float] = field(default_factory=dict)  # DiffusionGemma's, by request field

    @property
    def stacked_adapters(self) -> list[Adapter]:
        """The adapters that a pass may choose, by their number from 1."""
        return [*self.adapters.values(), *([self.draft] if self.draft else [])]

    @property
    def draft_adapter(self) -> int:
        """The number of `draft`, or 0, the base model's, if there is none."""
        return len(self.adapters) + 1 if self.draft else 0

    @property
    def tokenizer_folder(self) -> Path:
        adapter = self.merged.adapter.folder if self.merged else None
        return _tokenizer_folder(self.tokenizer, adapter, self.folder)

    @property
    def family(self) -> Family:
        return FAMILIES[self.spec.architecture]


def open_checkpoint(settings: Settings, warn: bool = True) -> Checkpoint:
    """Read the model that `settings` names, downloading it if need be."""
    folder, commit = find_folder(settings)
    chat_template = None if settings.chat_template is None else read_template_file(settings.chat_template)
    tokenizer = None
    if settings.tokenizer is not None and settings.tokenizer != settings.model:
        tokenizer = find_tokenizer(settings.tokenizer)
    found = {}
    for name, location in settings.adapters.items():
        with _about_adapter(name):
            found[name] = find_adapter(location)
    own_source, own_folder = None, None
    if holds_adapter(folder):
        own_source, own_folder = find_adapter(settings.model, commit)
        settings, folder, commit = find_base(settings, folder, commit)
    # The config comes first, so that an unsupported model is refused before gigabytes arrive.
    config = read_config(folder)
    spec = spec_from_config(
        config, partial(find_mask_id, _tokenizer_folder(tokenizer, own_folder, folder), warn=warn)
    )
    if warn:
        _warn_of_ignored_keys(config, spec)
    block = causal_block(spec, config, folder, settings.attention, warn, own_folder)
    spec = replace(spec, causal_block=block, method=decoding_method(spec, config, folder, warn, own_folder))
    _check_flags(settings, spec)
    loop = read_loop_defaults(folder) if spec.gemma else {}
    fetch_weights(settings, commit)
    if settings.load_format != "dummy":
        spec = as_stored(spec, config, folder, warn)
    merged, adapters = None, {}
    if own_source and own_folder:
        merged = MergedAdapter(read_adapter(own_source, own_folder, spec, warn), settings.model, spec)
        spec = merged.adapter.merged_spec(spec)
        if warn:
            _log_merge(merged)
    for name, place in found.items():
        with _about_adapter(name):
            adapters[name] = read_adapter(*place, spec, warn)
            adapters[name].require_unmerged(spec)
        if warn:
            _warn_of_another_base(name, adapters[name], settings.model, folder)
    draft = find_draft(settings, folder, commit, spec)
    if warn and (bundled := FAMILIES[spec.architecture].draft_folder):
        logger.info(
            "Self-speculation drafts %s %s/.",
            "with the adapter in" if draft else "with no adapter: there is no",
            bundled,
        )
    max_model_len = _max_model_len(settings, spec, warn)
    return Checkpoint(
        folder.resolve(), spec, max_model_len, commit, None, tokenizer, chat_template, merged, adapters,
        draft, loop,
    )  # fmt: skip


def _warn_of_ignored_keys(config: Mapping[str, Any], spec: ModelSpec) -> None:
    if spec.quantization and spec.quantization.rounds_kv:
        logger.warning(
            "The checkpoint has scales for a quantized KV cache. They are unused: KV is held in --dtype."
        )
    if unknown := unknown_keys(config, spec):
        logger.warning(
            "config.json has keys that Sangam does not know, and ignores: %s. If the model's own code uses "
            "them, replies may be wrong.",
            ", ".join(unknown),
        )


def _warn_of_another_base(name: str, adapter: Adapter, model: str, folder: Path) -> None:
    """It is not refused, since a renamed or quantized copy of the right base looks just the same."""
    stated, _ = base_named_by(adapter.folder)
    if stated and not any(may_be_same_model(stated, str(path)) for path in (folder, folder.resolve())):
        logger.warning(
            "The adapter %s was trained on %r, but the served model is %r. Unless their weights are the "
            "same, its replies may be wrong.",
            *(name, stated, model),
        )


def _check_flags(settings: Settings, spec: ModelSpec) -> None:
    shard_of(spec, 0, settings.tensor_parallel_size)  # refuses a size that does not divide the model
    if spec.quantization and settings.quantization not in (None, spec.quantization.nearest):
        raise ConfigError(
            f"--quantization {settings.quantization} cannot apply to a checkpoint that is already quantized "
            f"({spec.quantization.packing}, {spec.quantization.nearest}); leave the flag out"
        )


def default_max_model_len(spec: ModelSpec) -> int:
    """A worker may lower a block-causal model's to fit its memory."""
    return min(spec.max_positions, DEFAULT_MAX_MODEL_LEN if spec.causal_block is None else MAX_MODEL_LEN)


def _max_model_len(settings: Settings, spec: ModelSpec, warn: bool) -> int:
    max_model_len = settings.max_model_len or default_max_model_len(spec)
    trained = min(spec.max_positions, FAMILIES[spec.architecture].trained_length or spec.max_positions)
    if warn and max_model_len > trained:
        logger.warning(
            "Requests may have %d tokens, but this model was trained on %d: longer ones may get "
            "worse replies. --max-model-len sets the limit.",
            max_model_len,
            trained,
        )
    return max_model_len


def _log_merge(merged: MergedAdapter) -> None:
    logger.info("Merging the adapter %s into %s", merged.adapter.source.location, merged.base)
    if merged.base_spec.quantization:
        logger.warning("The matrices that it changes are held dequantized. --lora-modules keeps them packed.")


@contextmanager
def _about_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"--lora-modules {name}: {str(error).removeprefix('the model ')}") from None


def _tokenizer_folder(given: TokenizerSource | None, adapter: Path | None, base: Path) -> Path:
    """A trainer saves its tokenizer with the adapter, and may have changed the tokens or the template."""
    return given.folder if given else adapter if adapter and has_tokenizer(adapter) else base


def as_stored(spec: ModelSpec, config: Mapping[str, Any], folder: Path, warn: bool) -> ModelSpec:
    """Let the weights decide the vocabulary's size and the tying, which trainers leave stale in a config."""
    try:
        stored = locate_tensors(folder)
    except ConfigError:
        return spec  # whoever loads the weights reports this, and a simulation needs none
    names = FAMILIES[spec.architecture].embedding_and_head
    embedding, head = map(stored.get, names)
    if (either := embedding or head) and either.shape:
        resized = spec_from_config(config, lambda _: spec.mask_id, either.shape[0])
        spec = replace(spec, vocab_size=resized.vocab_size)
    # A quantized matrix is stored as several tensors, none of which need be named "weight".
    parts = [[key for key in stored if key.startswith(name.removesuffix("weight"))] for name in names]
    alike = embedding and head and sum(map(len, parts)) == 2 and same_bytes(embedding, head)
    if spec.tied_embeddings and all(parts) and not alike:
        if warn:
            logger.warning(
                "config.json ties the LM head to the embedding, but the stored head differs and is used."
            )
        return replace(spec, tied_embeddings=False)
    return spec
