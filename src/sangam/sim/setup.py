"""What is simulated: a model's costs, the settings of `sangam serve`, and the defaults of its requests."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from msgspec import structs

from sangam.core.errors import ConfigError, RequestError
from sangam.core.layout import Role, first_roles
from sangam.core.request.decoding import Decoding
from sangam.core.scheduling.capacity import Capacity, GuessLimits
from sangam.core.scheduling.sizing import MemoryBudget, fit_capacity
from sangam.core.settings import Settings, flag_of
from sangam.models.checkpoint import DEFAULT_MAX_MODEL_LEN as USUAL_MAX_MODEL_LEN
from sangam.models.checkpoint import Checkpoint, default_max_model_len
from sangam.models.sizes import (
    branch_sizes,
    buffer_sizes,
    cheap_rows,
    choose_limits,
    fit_worker,
    sliding_layers,
    with_mixture_budget,
)
from sangam.params import SamplingParams, in_terms_of_flags
from sangam.prepare.decoding import Limits, model_limits, resolve
from sangam.sim.cost import Work
from sangam.sim.profiles import ModelProfile, link_bytes_per_s
from sangam.sim.roofline import ITEMSIZE
from sangam.sim.sources import Estimate, find_costs

DEFAULT_MAX_MODEL_LEN = 8192  # of a measured model with full attention
_NOT_SIMULATED = ("lora_modules", "sampler_file", "enforce_eager", "deterministic")
_WIDER = (
    "These decodes have more rows than those that the profile timed, so their attention may take longer "
    "than simulated. Compare with an estimate, by leaving out --profile."
)
_ALWAYS_SHOWN = ("token_budget",)
_SHOWN_WITH_PREFILL_WORKERS = ("prefill_token_budget", "overflow_threshold")


@dataclass(frozen=True)
class Setup:
    model: str
    profile_name: str
    profile: ModelProfile | Estimate
    settings: Settings
    checkpoint: Checkpoint | None = None  # None is a model with full attention, of which no more is known
    notes: tuple[str, ...] = ()  # for every report and plan
    params: SamplingParams = field(default_factory=SamplingParams)

    @classmethod
    def choose(
        cls,
        settings: Settings,
        profile: str | None = None,
        model: str | None = None,
        tokens_per_pass: str | None = None,
        link_speed: float | None = None,
        hardware: str | None = None,
        params: SamplingParams | None = None,
    ) -> "Setup":
        if refused := [name for name in _NOT_SIMULATED if getattr(settings, name)]:
            raise ConfigError(f"{flag_of(refused[0])} cannot be simulated")
        link = None if link_speed is None else link_bytes_per_s(link_speed)
        setup = cls(*find_costs(settings, profile, model, hardware, link), params or SamplingParams())
        if tokens_per_pass is not None:
            setup = replace(setup, profile=structs.replace(setup.profile, tokens_per_pass=tokens_per_pass))
        setup._check_speculation()
        setup.usual_decoding()
        return replace(setup, notes=(*setup.notes, _WIDER)) if setup._decodes_are_wider() else setup

    @property
    def estimated(self) -> bool:
        return isinstance(self.profile, Estimate)

    def describe(self) -> dict[str, object]:
        """For a report: what always matters, and any other setting that is not the default."""
        shown = _ALWAYS_SHOWN + (_SHOWN_WITH_PREFILL_WORKERS if "prefill" in self.roles else ())
        settings = {
            name: "inf" if value == math.inf else value
            for name, value in asdict(self.settings).items()
            if name in shown
            or (value != getattr(Settings, name) and name not in ("layout", "gpus", "load_format"))
        }
        if self.settings.token_budget is None:
            several = len(self.roles) > 1
            settings["token_budget"] = "auto" if several else self.capacity("colocated").token_budget
        first = {"profile": self.profile_name}
        first |= {"hardware": self.profile.hardware} if isinstance(self.profile, Estimate) else {}
        first |= {"tokens_per_pass": self.profile.tokens_per_pass, "layout": self.layout}
        return first | settings | self.params.given()

    def serve_flags(self) -> dict[str, Any]:
        """The settings and request fields that are not the defaults, for a server with real weights."""
        settings = asdict(replace(self.settings, load_format="auto", dummy_acceptance=None))
        changed = {name: value for name, value in settings.items() if value != getattr(Settings, name)}
        return changed | self.params.given()

    def but(self, **settings: Any) -> "Setup":
        return replace(self, settings=replace(self.settings, **settings))

    @property
    def layout(self) -> str:
        settings = self.settings
        workers = max((settings.gpus or 1) // settings.tensor_parallel_size, 1)
        if settings.auto_layout:
            return f"auto:{len(first_roles(settings.layout, workers))}"
        return (settings.layout or f"{workers}C").upper()

    @property
    def roles(self) -> tuple[Role, ...]:
        roles, gpus = first_roles(self.layout, 1), self.settings.gpus
        ranks = self.settings.tensor_parallel_size
        if gpus is not None and len(roles) * ranks > gpus:
            each = f" holds at --tensor-parallel-size {ranks}" if ranks > 1 else ""
            raise ConfigError(
                f"--layout {self.layout} has more workers than --gpus {gpus}{each}, "
                "and workers that share a GPU are not simulated"
            )
        return roles

    @property
    def servers_max_model_len(self) -> int:
        """What `serve` takes if --max-model-len is not given."""
        return default_max_model_len(self.checkpoint.spec) if self.checkpoint else USUAL_MAX_MODEL_LEN

    def capacity(self, role: Role) -> Capacity:
        profile, settings = self.profile, self.settings
        as_served = self.estimated or (self.checkpoint and self.checkpoint.spec.causal_block)
        length = settings.max_model_len or (
            self.servers_max_model_len if as_served else DEFAULT_MAX_MODEL_LEN
        )
        memory = MemoryBudget(f"the {profile.device}", profile.memory_bytes)

        def step_bytes(rows: int) -> int:
            if isinstance(profile, ModelProfile):
                return rows * profile.step_row_bytes
            sharded = settings.tensor_parallel_size > 1
            return ITEMSIZE * sum(buffer_sizes(profile.step.spec, rows, sharded).values())

        if self.checkpoint is None:
            return fit_capacity(settings, role, length, memory, step_bytes, profile.kv_token_bytes)
        spec = self.checkpoint.spec
        settings = with_mixture_budget(settings, spec, step_bytes, memory) if profile.on_gpu else settings
        if isinstance(profile, Estimate):
            guesses = self._guess_limits()
            return fit_worker(
                settings, role, profile.step.spec, length, memory, step_bytes, ITEMSIZE, guesses
            )
        # What was measured is the memory that the rest of `fit_worker` leaves.
        sliding = sliding_layers(spec, profile.kv_token_bytes // spec.kv_groups[0].token_size)
        sizes = length, memory, step_bytes, profile.kv_token_bytes
        return fit_capacity(settings, role, *sizes, chunked=spec.causal_block is not None, sliding=sliding)

    def guess_limits(self, capacity: Capacity) -> GuessLimits | None:
        """Where a worker times some forwards at start-up, this goes by their costs."""
        if self.checkpoint is None or (limits := self._guess_limits()) is None:
            return None
        limits = replace(limits, rows=min(limits.rows, capacity.step_rows))
        if limits.guesses is not None or not self.profile.on_gpu:
            return limits
        spec, cost = self.checkpoint.spec, self.profile.step
        works = {rows: Work(1, rows, rows * rows, 0, 0, 0, 1) for rows in branch_sizes(spec, limits)}
        free, ahead = cheap_rows({rows: cost.seconds(one, 0) + cost.gap(one) for rows, one in works.items()})
        return replace(limits, free_rows=free, ahead_rows=ahead if spec.causal_block else 0)

    def limits(self, max_length: int, guided_length: int) -> Limits:
        limits = Limits(
            max_length=max_length, guided_length=guided_length, max_default_gen_length=None, stop_ids=()
        )
        return replace(limits, **model_limits(self.checkpoint)) if self.checkpoint else limits

    def usual_decoding(self) -> Decoding:
        """That of a request which leaves all to the defaults."""
        try:
            return resolve(self.params, 1, self.limits(2**20, 2**20))[0]
        except RequestError as error:
            raise ConfigError(in_terms_of_flags(error)) from None

    def _guess_limits(self) -> GuessLimits | None:
        """Nothing is known of a model's guesses, as with dummy weights."""
        if self.checkpoint is None:
            return None
        settings = replace(self.settings, load_format="dummy")
        return choose_limits(settings, self.checkpoint.spec, self.profile.on_gpu)

    def _decodes_are_wider(self) -> bool:
        """Than those of a profile that charges them by their keys, and so not for each further row."""
        if isinstance(self.profile, Estimate) or not self.profile.step.decode_key_s:
            return False
        timed = replace(self, params=SamplingParams()).usual_decoding().block_length
        return self.usual_decoding().block_length > timed or self.settings.dummy_acceptance is not None

    def _check_speculation(self) -> None:
        speculation, acceptance = self.settings.speculation, self.settings.dummy_acceptance
        if acceptance is None and speculation not in ("auto", "off", 0):
            raise ConfigError(f"--speculation {speculation} needs an acceptance: give --dummy-acceptance")
        if acceptance is not None and speculation not in ("off", 0) and self._guess_limits() is None:
            raise ConfigError(
                f"--dummy-acceptance cannot be simulated for {self.model}: it needs a known model that "
                "unmasks, without block routing"
            )
