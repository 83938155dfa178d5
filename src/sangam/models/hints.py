"""Finds the mask token, causal block size and method of checkpoints whose config.json leaves them out."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

from sangam.core.errors import ConfigError
from sangam.core.request.decoding import MethodName
from sangam.models.families import FAMILIES
from sangam.models.family import Family
from sangam.models.files import has_tokenizer, read_optional_json
from sangam.models.spec import ModelSpec

logger = logging.getLogger(__name__)

_SPELLS_MASK = re.compile(r"\W+(mdm_)?mask(_token)?\W+", re.IGNORECASE)


def find_mask_id(folder: Path, family: Family, warn: bool) -> int:
    config = read_optional_json(folder / "tokenizer_config.json")
    named = config.get("mask_token") or read_optional_json(folder / "special_tokens_map.json").get(
        "mask_token"
    )
    token = (named.get("content") if isinstance(named, dict) else named) or family.mask_token
    added: dict[int, str] = {}
    for content, token_id in _added_tokens(folder, config):
        if re.fullmatch("[0-9]{1,9}", str(token_id)):
            if content == token:
                return int(token_id)
            added.setdefault(int(token_id), str(content))
    alike = [token_id for token_id, content in added.items() if _SPELLS_MASK.fullmatch(content)]
    if family.mask_id in alike or not has_tokenizer(folder):
        return family.mask_id
    if len(alike) == 1 and not named:
        return alike[0]
    if alike or family.mask_id not in added:
        raise ConfigError(f"config.json lacks mask_token_id, and the tokenizer in {folder} lacks {token!r}")
    if warn:
        logger.warning(
            "The mask is taken to be %r, which has %s's usual id. mask_token_id in config.json sets it.",
            added[family.mask_id],
            family.name,
        )
    return family.mask_id


def _added_tokens(folder: Path, config: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Each added token's text and id. added_tokens.json comes last, since SDAR's is wrong."""
    if isinstance(by_id := config.get("added_tokens_decoder"), dict):
        yield from ((entry.get("content"), key) for key, entry in by_id.items() if isinstance(entry, dict))
    if isinstance(listed := read_optional_json(folder / "tokenizer.json").get("added_tokens"), list):
        yield from ((entry.get("content"), entry.get("id")) for entry in listed if isinstance(entry, dict))
    yield from read_optional_json(folder / "added_tokens.json").items()


def causal_block(
    spec: ModelSpec, config: Mapping[str, Any], folder: Path, asked: str, warn: bool, adapter: Path | None
) -> int | None:
    """The size of the model's causal blocks, or None for full attention. `asked` is --attention.

    Some families state it only in the model's name. In the hub's cache, a folder above has that name.
    The name of a merged `adapter` tells what its base's does not.
    """
    family = FAMILIES[spec.architecture]
    names = _model_names(config, folder)
    tuned = _names(adapter) if adapter else []
    possible = list(family.block_by_name.values()) or [spec.causal_block]
    blocks = [block for block in possible if asked in ("auto", _kind(block))]
    if not blocks:
        raise ConfigError(
            f"--attention {asked} does not suit {family.name}: its attention is {_kind(possible[0])}"
        )
    if family.block_pattern and all(config.get(key) is None for key in family.config_keys["causal_block"]):
        sizes = (int(match[1]) for name in names + tuned if (match := re.search(family.block_pattern, name)))
        return next(sizes, spec.causal_block)
    if len(blocks) == 1:
        return blocks[0]
    of_base, of_adapter = _first_word(family, names), _first_word(family, tuned)
    if warn and of_base and of_adapter and of_base != of_adapter:
        logger.warning(
            "The adapter's name says %s, but its base's says %s, which is followed. --attention sets it.",
            of_adapter,
            of_base,
        )
    if word := of_base or of_adapter:
        return family.block_by_name[word]
    if warn:
        logger.warning(
            "The model's name does not say whether it is %s, so its attention is taken to be %s. "
            "--attention sets it.",
            " or ".join(family.block_by_name),
            _kind(blocks[0]),
        )
    return blocks[0]


def decoding_method(
    spec: ModelSpec, config: Mapping[str, Any], folder: Path, warn: bool, adapter: Path | None
) -> MethodName:
    """LLaDA2.1 edits and LLaDA2.0 does not, yet their configs are the same. The nearest name decides."""
    if (pattern := FAMILIES[spec.architecture].version_pattern) is None:
        return spec.method
    names = _model_names(config, folder) + (_names(adapter) if adapter else [])
    versions = ({*re.findall(pattern, name)} for name in names)
    minor = next((found.pop() for found in versions if len(found) == 1), "0")
    if spec.edit_tokens:
        choice = "Editing is on, with insertion and deletion: config.json has LLaDA2.2's edit tokens."
    elif minor != "0":
        choice = (
            f"Editing is on, since the model's name says LLaDA2.{minor}. The default is quality mode: "
            "threshold 0.7 and editing_threshold 0.5."
        )
    else:
        choice = "No editing, since the model's name does not say LLaDA2.1. --editing-threshold turns it on."
    if warn:
        logger.info(choice)
    return spec.method if minor == "0" else "edit"


def _model_names(config: Mapping[str, Any], folder: Path) -> list[str]:
    return [*_names(folder), *reversed(str(config.get("_name_or_path", "")).split("/"))]


def _first_word(family: Family, names: list[str]) -> str | None:
    """Of the words that tell a family's attention, the first that one of the names has alone."""
    found = ([word for word in family.block_by_name if word in name.lower()] for name in names)
    return next((words[0] for words in found if len(words) == 1), None)


def _names(folder: Path) -> list[str]:
    """The names along the path and along each link that leads from it to the folder, innermost first."""
    paths = [folder.absolute()]
    while paths[-1].is_symlink():
        paths.append(paths[-1].parent.resolve() / paths[-1].readlink())
    parts = (reversed(Path(os.path.normpath(path)).parts) for path in (*paths, folder.resolve()))
    return [name for level in zip_longest(*parts) for name in level if name]


def _kind(block: int | None) -> str:
    return "full" if block is None else "block-causal"
