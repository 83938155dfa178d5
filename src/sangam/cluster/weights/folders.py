"""The front process's check of a folder of new weights, before any worker reads it."""

import os
from pathlib import Path

from sangam.cluster.weights.messages import FromFolder
from sangam.core.errors import ConfigError, RequestError
from sangam.models.files import has_tokenizer
from sangam.models.spec import ModelSpec
from sangam.models.updates import open_update, stamp_of
from sangam.text.checks import quote
from sangam.text.tokenizer import Tokenizer


def check_folder(path: str | os.PathLike[str], spec: ModelSpec, tokenizer: Tokenizer | None) -> FromFolder:
    """It blocks. A tokenizer in the folder must spell every token as `tokenizer` does, if that is given."""
    try:
        folder = Path(os.path.expanduser(path)).resolve()  # a link such as `latest` may move on
        stamp = stamp_of(open_update(folder, spec))
        if tokenizer and has_tokenizer(folder):
            _require_same_tokens(folder, tokenizer)
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError(str(error), "model_path") from None
    return FromFolder(str(folder), stamp)


def _require_same_tokens(folder: Path, served: Tokenizer) -> None:
    """A token that only one of them has, such as a trainer's padding, does no harm."""
    own = Tokenizer(folder)
    for token in range(min(own.size, served.size)):
        new, old = own.to_bytes([token], False), served.to_bytes([token], False)
        if new and old and new != old:
            raise ConfigError(
                f"{folder} has another tokenizer: its token {token} is {quote(new.decode(errors='replace'))},"
                f" and the server's {quote(old.decode(errors='replace'))}"
            )
