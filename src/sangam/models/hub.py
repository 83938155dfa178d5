"""Downloads a model from the Hugging Face hub, into the cache that transformers uses too.

Only files that Sangam reads are asked for. So no code or pickle arrives, and the cache need hold no more.
"""

import glob
import logging
import re
import time
from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten

from sangam.core.errors import ConfigError
from sangam.models.files import INDEX, WHOLE, read_optional_json
from sangam.models.headers import indexed_files
from sangam.models.quantization.config import LEGACY_FILES

logger = logging.getLogger(__name__)

_CONFIGS = ("config.json", "adapter_config.json")
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
# transformers does not fetch these for every model, so a cache that it filled may lack them.
_SUPPLEMENTS = ("generation_config.json", "special_tokens_map.json", "added_tokens.json")
_PAUSES_S = (1, 2, 4, 8, 16)  # before each retry, where the hub does not say how long to wait
_LONGEST_PAUSE_S = 300  # the hub's limits are for five minutes


class _NotCachedError(ConfigError):
    """The hub is out of reach, and the cache lacks a file."""


def download_description(name: str, revision: str | None, with_tokenizer: bool) -> Path:
    """Fetch all but the weights. The folder is named after the commit."""
    needed = _CONFIGS + (_TOKENIZER if with_tokenizer else ())
    try:
        folder = download(name, revision, needed + _SUPPLEMENTS)
    except _NotCachedError:
        folder = download(name, revision, needed)
        absent = ", ".join(file for file in _SUPPLEMENTS if not (folder / file).exists())
        logger.warning("Going on without %s, which may name stop tokens: the hub is out of reach.", absent)
    if with_tokenizer:
        download_if_reachable(name, folder.name, ["additional_chat_templates/tool_use.jinja"])
    # These are read only where newer files do not take their place.
    older = [] if read_optional_json(folder / "config.json").get("quantization_config") else [*LEGACY_FILES]
    if with_tokenizer and not (folder / "tokenizer.json").exists():
        older += ["vocab.json", "merges.txt"]
    return download(name, folder.name, older)


def download_weights(name: str, commit: str) -> None:
    """Fetch the shards that `find_shards` will choose."""
    try:
        if (download(name, commit, [WHOLE]) / WHOLE).exists():
            return
    except _NotCachedError:
        pass  # the cache may hold the same weights as shards
    folder = download(name, commit, [INDEX])
    listed = indexed_files(folder) if (folder / INDEX).exists() else []
    shards = [glob.escape(file) for file in listed if file.endswith(".safetensors")]
    download(name, commit, shards or ["model*.safetensors"])


def download_if_reachable(name: str, commit: str, files: Sequence[str]) -> bool:
    """Fetch files that the model can do without. False if neither the cache nor the hub can give them."""
    try:
        download(name, commit, files)
    except _NotCachedError:
        logger.warning("Going on without %s: the hub is out of reach.", ", ".join(files))
        return False
    return True


def download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Fetch those of the model's files that match, and retry while the hub limits the rate."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise ConfigError(f"the model {name!r} is not a folder, a hub id such as owner/name, or demo")
    from huggingface_hub import snapshot_download

    pauses = list(_PAUSES_S)
    while True:
        try:
            # The library warns if nothing matches, and one of the configs always does.
            wanted = ["config.json", "adapter_config.json", *patterns]
            return Path(snapshot_download(name, revision=revision, allow_patterns=wanted))
        except Exception as error:  # the hub's HTTP library, and so its errors, differ between versions
            if not pauses or (pause := _pause_asked_for(error, pauses.pop(0))) is None:
                raise _explained(error, name, revision, patterns) from None
        logger.warning("The hub answered 429 (too many requests). Retrying in %d s.", pause)
        time.sleep(pause)


def _pause_asked_for(error: BaseException | None, default: int) -> int | None:
    """The seconds to wait if a 429 caused the error, and otherwise None."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    if response is None or response.status_code != 429:
        return _pause_asked_for(error.__cause__, default)
    asked = re.fullmatch("([0-9]{1,9})", response.headers.get("Retry-After", "")) or re.search(
        r"\bt=([0-9]{1,9})", response.headers.get("RateLimit", "")
    )
    return min(int(asked[1]), _LONGEST_PAUSE_S) if asked else default


def _explained(error: Exception, name: str, revision: str | None, patterns: Sequence[str]) -> ConfigError:
    from huggingface_hub import errors

    kind = ConfigError
    if isinstance(error, errors.GatedRepoError):
        cause = "it is gated; accept its terms on the hub and set HF_TOKEN"
    elif isinstance(error, errors.RevisionNotFoundError):
        cause = f"it has no --revision {revision}"
    elif isinstance(error, errors.RepositoryNotFoundError):
        cause = "the hub has no such model (a private one needs HF_TOKEN)"
    elif _pause_asked_for(error, 0) is not None:
        cause = "the hub keeps answering 429 (too many requests); try later, or set HF_TOKEN"
    elif isinstance(error, errors.LocalEntryNotFoundError):
        kind, files = _NotCachedError, shorten(", ".join(patterns), 150)
        cause = f"the cache lacks some of {files}, and the hub is out of reach: {error.__cause__ or error}"
    else:
        cause = str(error)
    return kind(f"the model {name!r} is not a folder and cannot be downloaded: {shorten(cause, 500)}")
