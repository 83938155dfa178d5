"""Profiles: JSON files that say, for each model, what an engine on some device costs."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from sangam.core.errors import ConfigError
from sangam.core.request.decoding import MethodName
from sangam.core.settings import Settings
from sangam.models.checkpoint import Checkpoint, default_max_model_len
from sangam.models.config import read_config, spec_from_config
from sangam.sim.cost import Count, Seconds, StepCost, Work
from sangam.sim.files import read_versioned

FORMAT_VERSION = 2  # 1 lacks `described` and `decode_key_s`. A file with neither is still written as that
BUNDLED = ("h100", "paper")
_BUNDLED_FOLDER = Path(__file__).resolve().parents[1] / "data" / "profiles"

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**60)]


class Sample(NamedTuple):
    """One timed step. `seconds` run from the end of the step before."""

    work: Work
    scheduled_ahead: bool
    end_s: Seconds
    seconds: Annotated[float, msgspec.Meta(ge=1e-9, le=1e6)]


class DescribedModel(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What decides how a model is decoded: its config.json, and what its name or a flag added to that."""

    causal_block: Annotated[int, msgspec.Meta(ge=1, le=4096)] | None
    method: MethodName
    config: Mapping[str, Any]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "DescribedModel":
        spec = checkpoint.spec
        return cls(causal_block=spec.causal_block, method=spec.method, config=read_config(checkpoint.folder))

    def checkpoint(self, settings: Settings) -> Checkpoint:
        spec = spec_from_config(self.config, find_mask=lambda _: 0)  # no token is ever looked at
        spec = replace(spec, causal_block=self.causal_block, method=self.method)
        if settings.attention not in ("auto", kind := "block-causal" if self.causal_block else "full"):
            raise ConfigError(f"--attention {settings.attention} does not suit this model, whose is {kind}")
        return Checkpoint(Path(), spec, default_max_model_len(spec))


class WorkerProfile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a measured profile and an estimate both have."""

    checkpoint: str  # what `sangam serve` is given
    serve_flags: tuple[str, ...] = ()  # those that the costs depend on
    device: str
    source: str  # where the figures come from
    tokens_per_pass: str = "1-3"
    schedules_ahead: bool = msgspec.field(default=True, name="plans_ahead")
    memory_bytes: Positive  # what the weights leave for the KV pool and the activations
    kv_token_bytes: Positive
    step_row_bytes: Count  # activations
    link_bytes_per_s: Annotated[float, msgspec.Meta(ge=1, le=1e18)]
    streams_kv: bool = True  # layer by layer, while the prefill runs
    transfer_stall: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0  # of its time, lost at each end
    round_trip_s: Seconds = 0.0005  # from a worker's report to the command that answers it
    request_s: Seconds = 0.002  # HTTP, in and out

    @property
    def on_gpu(self) -> bool:
        return self.device != "CPU"

    def transfer_s(self, tokens: int) -> float:
        return tokens * self.kv_token_bytes / self.link_bytes_per_s


class ModelProfile(WorkerProfile, frozen=True, kw_only=True):
    described: DescribedModel | msgspec.UnsetType = msgspec.UNSET
    step: StepCost
    samples: tuple[Sample, ...] = ()


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: int
    models: Annotated[dict[str, ModelProfile], msgspec.Meta(min_length=1)]

    def choose(self, model: str | None) -> tuple[str, ModelProfile]:
        """The first model, unless one is named."""
        for name, profile in self.models.items():
            if model is None or short_name(model) == short_name(name) or model == profile.checkpoint:
                return name, profile
        raise ConfigError(
            f"--model {model!r} is not in the profile, which has {', '.join(self.models)}; "
            "`sangam profile` measures others, and without --profile they are estimated"
        )


def short_name(model: str) -> str:
    """`llada-8b` for GSAI-ML/LLaDA-8B-Instruct, and `dream-7b` for Dream-org/Dream-v0-Instruct-7B."""
    return re.sub(r"-(instruct|v0)\b", "", Path(model).name.lower()) or "model"


def link_bytes_per_s(link_speed: float) -> float:
    if not 0.001 <= link_speed <= 1e6:
        raise ConfigError(f"--link-speed must be between 0.001 and 1000000 GB/s, not {link_speed:g}")
    return link_speed * 1e9


def load_profile(name: str) -> Profile:
    """A bundled profile, or else a file."""
    if name.lower() in BUNDLED:
        return _read_bundled(name.lower())
    if not os.path.lexists(os.path.expanduser(name)):
        raise ConfigError(f"--profile {name!r} is not {', '.join(BUNDLED)} or a file")
    return read_profile(Path(os.path.expanduser(name)))


@cache
def _read_bundled(name: str) -> Profile:
    return read_profile(_BUNDLED_FOLDER / f"{name}.json")


def read_profile(path: Path) -> Profile:
    return read_versioned(path, Profile, "profile", FORMAT_VERSION)


def write_profile(profile: Profile, path: Path) -> None:
    added = [field for one in profile.models.values() for field in (one.described, one.step.decode_key_s)]
    version = 1 if all(field is msgspec.UNSET for field in added) else FORMAT_VERSION
    text = json.dumps(msgspec.to_builtins(Profile(version, profile.models)), indent=2)
    # Each list of numbers goes on one line, and so does each sample.
    flat = r"\[[-+.,e\d\s]*\]"
    text = re.sub(rf"\[\n\s*{flat},[-+.,\w\s]*\n\s*\]|{flat}(?=,?\n)", _on_one_line, text)
    try:
        path.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write the profile {str(path)!r}: {error.strerror}") from None


def _on_one_line(match: re.Match[str]) -> str:
    return json.dumps(json.loads(match[0]))
