"""The front process decides once what the model is, and its workers take that from their `Welcome`.

So a worker that starts later is not misled by a branch or a link that has moved, or by its folder's name.
"""

import os
import tokenize
from contextlib import suppress
from dataclasses import fields, replace
from hashlib import sha256

from sangam.cluster.messages import Welcome
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.models.checkpoint import Checkpoint, MergedAdapter, default_max_model_len
from sangam.models.config import read_config, spec_from_config
from sangam.models.hub import download_description
from sangam.models.locations import (
    TokenizerSource,
    fetch_weights,
    find_folder,
    find_tokenizer,
    names_a_folder,
)
from sangam.models.lora.adapter import Adapter, read_adapter
from sangam.models.lora.draft import find_draft
from sangam.models.lora.sources import AdapterSource, find_adapter, holds_adapter, holds_base
from sangam.models.spec import ModelSpec
from sangam.models.updates import stamp_of
from sangam.text.vocabulary import Vocabulary, load_vocabulary


def make_welcome(settings: Settings, checkpoint: Checkpoint, vocabulary: Vocabulary) -> Welcome:
    if merged := checkpoint.merged:
        settings = replace(settings, model=merged.base, revision=None)
    model = os.path.abspath(settings.model) if names_a_folder(settings.model) else settings.model
    local = settings.model != "demo" and checkpoint.commit is None
    source = checkpoint.tokenizer
    tokenizer = None if source is None else settings.tokenizer if source.commit else str(source.folder)
    return Welcome(
        settings=replace(
            settings,
            model=model,
            tokenizer=tokenizer,
            cluster_token=None,
        ),
        token_limit=vocabulary.token_limit,
        spec=merged.base_spec if merged else checkpoint.spec,
        stop_ids=vocabulary.stop_ids,
        tokenizer_digest=vocabulary.digest(),
        commit=checkpoint.commit,
        folder=str(checkpoint.folder) if local else None,
        tokenizer_commit=source.commit if source else None,
        chat_template=checkpoint.chat_template,
        merged=merged.adapter.source if merged else None,
        adapters=tuple(adapter.source for adapter in checkpoint.adapters.values()),
        draft_digest=checkpoint.draft.source.digest if checkpoint.draft else None,
        sampler_source=None if settings.sampler_file is None else read_samplers(settings.sampler_file),
    )


def digest_of(welcome: Welcome, checkpoint: Checkpoint) -> str:
    """A hash of the server's flags, and of the files that it starts from."""
    files = None
    if welcome.settings.load_format != "dummy":
        with suppress(ConfigError, OSError):  # only workers need the weights, and they name what is missing
            files = checkpoint.commit or stamp_of(checkpoint)
    return sha256(repr((welcome, checkpoint.loop_defaults, files)).encode()).hexdigest()


def check_samplers(welcome: Welcome, own_file: str | None) -> None:
    """A worker that joins by hand runs only code that it has itself, since anyone may be at that address."""
    if own_file is None and welcome.sampler_source is not None:
        raise ConfigError("the server has a --sampler-file: give this worker a copy of it, by the same flag")
    if own_file is not None and welcome.sampler_source is None:
        raise ConfigError("--sampler-file: the server has none")
    if own_file is not None and read_samplers(own_file) != welcome.sampler_source:
        raise ConfigError(f"--sampler-file {own_file} differs from the one that the server started with")


def read_samplers(path: str) -> str:
    try:
        with tokenize.open(os.path.expanduser(path)) as file:
            return file.read()
    except (OSError, SyntaxError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(f"cannot read --sampler-file {path}: {cause}") from None


def open_served_checkpoint(
    welcome: Welcome, own_model: str | None, check: bool, own_tokenizer: str | None = None
) -> Checkpoint:
    """Find the server's model on this host, at `own_model` and `own_tokenizer` if those are given.

    With `check`, its config and tokenizer must match the server's. The server compares the weights.
    """
    settings = _where_to_look(welcome, own_model)
    folder, commit = find_folder(settings)
    spec, merged = welcome.spec, None
    if source := welcome.merged:
        if own_model is not None and holds_adapter(folder):
            source = replace(source, location=settings.model, commit=commit)
            fetch_weights(settings, commit)
            if not holds_base(folder, settings.load_format == "dummy"):
                folder, commit = find_folder(settings := _where_to_look(welcome, None))
        if source.commit:  # an adapter on the hub may have the tokenizer too
            download_description(source.location, source.commit, welcome.settings.tokenizer is None)
        merged = MergedAdapter(_same_adapter(source, spec), settings.model, spec)
        spec = merged.adapter.merged_spec(spec)
    adapters = zip(settings.adapters, welcome.adapters, strict=True)
    checkpoint = Checkpoint(
        folder.resolve(),
        spec,
        settings.max_model_len or default_max_model_len(spec),
        commit,
        welcome.stop_ids,
        _tokenizer_of(welcome, own_tokenizer),
        welcome.chat_template,
        merged,
        {name: _same_adapter(one, spec) for name, one in adapters},
    )
    if check and (difference := _difference(checkpoint, welcome)):
        raise ConfigError(f"{settings.model} is not the server's model: {difference}")
    if checkpoint.tokenizer and load_vocabulary(checkpoint).digest() != welcome.tokenizer_digest:
        raise ConfigError(f"the tokenizer in {checkpoint.tokenizer_folder} is not the server's")
    fetch_weights(settings, commit)
    if welcome.draft_digest is None:
        return checkpoint
    draft = find_draft(settings, folder, commit, spec)
    if draft is None or draft.source.digest != welcome.draft_digest:
        raise ConfigError(
            f"{folder} lacks the adapter that the server has in {checkpoint.family.draft_folder}/"
        )
    return replace(checkpoint, draft=draft)


def _where_to_look(welcome: Welcome, own_model: str | None) -> Settings:
    shared = welcome.settings
    if own_model is not None and own_model != shared.model:
        return replace(shared, model=own_model)
    if own_model is None and welcome.folder is not None and os.path.isdir(welcome.folder):
        return replace(shared, model=welcome.folder)
    return replace(shared, revision=welcome.commit or shared.revision)


def _same_adapter(served: AdapterSource, spec: ModelSpec) -> Adapter:
    source, folder = find_adapter(served.location, served.commit)
    if source.digest != served.digest:
        raise ConfigError(f"the adapter in {folder} differs from the one that the server started with")
    return read_adapter(source, folder, spec)


def _tokenizer_of(welcome: Welcome, own: str | None) -> TokenizerSource | None:
    shared = welcome.settings.tokenizer
    if own is not None and own != shared:
        return find_tokenizer(own)
    return None if shared is None else find_tokenizer(shared, welcome.tokenizer_commit)


def _difference(checkpoint: Checkpoint, welcome: Welcome) -> str | None:
    own = spec_from_config(
        read_config(checkpoint.folder), lambda _: welcome.spec.mask_id, welcome.spec.vocab_size
    )
    not_from_config = ("causal_block", "method", "tied_embeddings")  # the name or the weights have a say
    for name in (item.name for item in fields(own) if item.name not in not_from_config):
        if getattr(own, name) != getattr(welcome.spec, name):
            return f"its config gives {name} as {getattr(own, name)}, not {getattr(welcome.spec, name)}"
    has_own = welcome.tokenizer_digest and checkpoint.tokenizer is None
    if has_own and load_vocabulary(checkpoint).digest() != welcome.tokenizer_digest:
        return "its tokenizer differs"
    return None
