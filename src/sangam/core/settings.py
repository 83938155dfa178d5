"""Every setting of the engine and the cluster. Each field is a flag of `sangam serve`."""

# ruff: noqa: RUF009 (`_setting` returns a field, not a shared default)

import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, SupportsIndex, cast, get_args, get_origin

from sangam.core.errors import ConfigError
from sangam.core.layout import MAX_WORKERS, Role, first_roles, is_auto
from sangam.core.request.branches import MAX_GUESSES

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Transport = Literal["ipc", "nccl", "gloo"]  # for KV between workers, best first
TransportChoice = Literal["auto", Transport]
ReasoningParser = Literal[
    "auto", "off", "gemma4", "think", "deepseek_r1", "qwen3", "nemotron_v3", "nemotron_3"
]
TokenBudget = int | Literal["auto"] | None
Speculation = int | Literal["auto", "off"]
LARGEST_AUTO_BUDGET = 8192
MAX_MODEL_LEN = 2**20
TOKEN_VARIABLE = "SANGAM_CLUSTER_TOKEN"


def _setting(default: Any, help: str, between: tuple[float, float] | None = None) -> Any:
    return field(default=default, metadata={"help": help, "between": between})


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str = _setting("demo", "A hub id, a folder, or demo.")
    revision: str | None = _setting(None, "The branch, tag or commit of a hub model.")
    tokenizer: str | None = _setting(None, "A folder or hub id with the tokenizer. By default, the model's.")
    chat_template: str | None = _setting(
        None, "A file with a Jinja chat template. By default, the tokenizer's."
    )
    reasoning_parser: ReasoningParser = _setting(
        "auto",
        "How a chat's reasoning is split from its answer. auto does so for DiffusionGemma, Nemotron, iLLaDA "
        "and LLaDA2.2. All names but gemma4 mean <think> tags.",
    )
    load_format: Literal["auto", "safetensors", "dummy"] = _setting(
        "auto", "dummy gives random weights from config.json alone."
    )
    attention: Literal["auto", "full", "block-causal"] = _setting(
        "auto", "For the dllm models: full for mdlm, block-causal for bd3lm. auto goes by the model's name."
    )
    device: str = _setting("auto", "auto, cpu, cuda or cuda:N.")
    dtype: Dtype = _setting(
        "auto",
        "auto is bfloat16 on a GPU. On a CPU it is float32 for models under 2B parameters, unless "
        "--quantization int8 is faster in bfloat16.",
    )
    quantization: Literal["fp8", "int8", "int4"] | None = _setting(
        None, "Lossy: quantize the layers' weights at load. A checkpoint that is quantized needs no flag."
    )
    lora_modules: Sequence[str] = _setting(
        (), "LoRA adapters to serve beside the model, each a folder or hub id. A request's model chooses one."
    )
    enable_lora: bool = _setting(False, "Accepted as in vLLM, and not needed.")
    sampler_file: str | None = _setting(
        None,
        "A Python file with samplers of your own, which every worker runs. A request's sampler chooses one.",
    )
    max_model_len: int | None = _setting(
        None,
        "Most tokens of prompt plus canvas. By default the model's limit: as far as memory allows for a "
        "block-causal model, and at most 4096 for any other.",
        (2, MAX_MODEL_LEN),
    )
    token_budget: TokenBudget = _setting(
        None,
        "The Batcher's tokens for each step (tau), or auto to follow the load. By default "
        f"{LARGEST_AUTO_BUDGET} on a lone worker, or twice that for many small experts, and auto on several.",
        (1, 2**17),
    )
    max_num_seqs: int = _setting(256, "Requests at once on a worker.", (1, 4096))
    max_pending: int = _setting(4096, "Requests that may wait; more get a 429.", (1, 2**24))
    request_timeout: float | None = _setting(
        None, "Seconds after which a request is given up. By default, never.", (0.001, math.inf)
    )
    allow_unknown_fields: bool = _setting(
        False, "Ignore the request fields that Sangam does not implement, and log each name once."
    )
    gpu_memory_utilization: float = _setting(0.92, "The share of a GPU's memory to use.", (0.001, 1))
    kv_cache_tokens: int | None = _setting(
        None, "A worker's KV pool, rounded up to whole pages. By default, what memory allows.", (2, 2**31)
    )
    page_size: int = _setting(128, "Tokens in a KV page; a power of two.", (1, 4096))
    enable_prefix_caching: bool = _setting(
        True, "Share the KV of equal prefixes between requests. Only block-causal models can."
    )
    enable_sleep_mode: bool = _setting(False, "Hold GPU memory so that sleep can give it back to a trainer.")
    deterministic: bool = _setting(
        False, "Make each reply the same to the bit, whatever shares its batch. It costs some speed."
    )
    enforce_eager: bool = _setting(False, "Do not use CUDA graphs.")
    tokens_per_pass: str | None = _setting(
        None, "With dummy weights: commit N tokens in every pass, or a random number such as 1-3."
    )
    speculation: Speculation = _setting(
        "auto",
        "Lossless guesses for each pass: auto for as many as are nearly free, off, or exactly N.",
        (0, MAX_GUESSES),
    )
    dummy_acceptance: float | None = _setting(
        None,
        "With dummy weights, which otherwise never speculate: do the work of at least 3 guesses, and let "
        "each forward gain one pass with this probability.",
        (0, 1),
    )
    layout: str | None = _setting(
        None,
        "Workers by role, as in 8C, 5P3D or 5P3C, or auto for roles that follow the load (auto:4 for four "
        "workers). By default one colocated worker for each GPU.",
    )
    gpus: int | None = _setting(None, "How many GPUs to use. By default, all.", (1, MAX_WORKERS))
    tensor_parallel_size: int = _setting(
        1, "Ranks in each worker, which share the model: GPUs of one host, or processes on a CPU.", (1, 64)
    )
    launcher: Literal["local", "ray"] = _setting(
        "local", "ray places the workers on the Ray cluster at RAY_ADDRESS."
    )
    prefill_token_budget: int = _setting(4096, "The token budget of prefill workers.", (1, 2**17))
    overflow_threshold: float = _setting(
        8192.0,
        "Outstanding prefill tokens at which a worker takes no more (theta); may be inf.",
        (1, math.inf),
    )
    routing: Literal["least-loaded", "round-robin", "random"] = _setting(
        "least-loaded", "How the Router chooses among the workers that qualify."
    )
    ordering: Literal["arrival", "fewest-blocks"] = _setting(
        "arrival", "The order of a Batcher's waiting prefills."
    )
    kv_transport: TransportChoice = _setting(
        "auto", "How KV moves between workers. auto takes the first of ipc, nccl and gloo that works."
    )
    cluster_host: str = _setting("127.0.0.1", "The address on which workers reach this server.")
    cluster_port: int = _setting(0, "The port for workers. By default, any free one.", (0, 65535))
    cluster_token: str | None = field(
        default=None,
        repr=False,
        metadata={"help": "The secret that a joining worker must present.", "env": TOKEN_VARIABLE},
    )
    no_worker_timeout: float | None = _setting(
        None,
        "Seconds without any worker after which requests get a 503. By default twice the time that "
        "start-up took, and at least 30.",
        (0, math.inf),
    )
    step_timeout: float | None = _setting(
        None,
        "Seconds in one step after which a worker counts as hung. By default 60 on a GPU, 1800 on a CPU.",
        (0.5, math.inf),
    )
    worker_timeout: float = _setting(
        10.0, "Seconds of silence after which a worker counts as dead.", (0.5, 86400)
    )

    def following(self, dtype: Dtype) -> "Settings":
        """For later workers, which take the first one's dtype whatever `auto` would mean on their devices."""
        # Naming float32 would stop int8 from rounding the inputs, as the first worker does.
        return self if (self.quantization, dtype) == ("int8", "float32") else replace(self, dtype=dtype)

    def __post_init__(self) -> None:
        if type(cast(object, self.tokens_per_pass)) is int:
            object.__setattr__(self, "tokens_per_pass", str(self.tokens_per_pass))
        if isinstance(self.speculation, str) and re.fullmatch("[0-9]{1,6}", self.speculation):
            object.__setattr__(self, "speculation", int(self.speculation))
        object.__setattr__(self, "lora_modules", _named_adapters(self.lora_modules))
        for setting in fields(self):
            if isinstance(value := getattr(self, setting.name), SupportsIndex) and type(value) is not bool:
                object.__setattr__(self, setting.name, operator.index(value))  # such as NumPy's integers
            _check(setting.name, getattr(self, setting.name), setting.type, setting.metadata.get("between"))
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", self.device):
            raise ConfigError(f"--device must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        if self.page_size & (self.page_size - 1):
            raise ConfigError(f"--page-size must be a power of two, not {self.page_size}")
        if self.cluster_token is not None and not re.fullmatch(r"\s*[!-~]{1,1024}\s*", self.cluster_token):
            raise ConfigError("--cluster-token must be 1 to 1024 ASCII characters, without spaces")
        first_roles(self.layout, 1)
        if self.forced_commits is not None and self.load_format != "dummy":
            raise ConfigError("--tokens-per-pass changes the output, so it needs --load-format dummy")
        if self.dummy_acceptance is not None and self.load_format != "dummy":
            raise ConfigError("--dummy-acceptance changes the output, so it needs --load-format dummy")

    @property
    def adapters(self) -> dict[str, str]:
        """The folder or hub id of each adapter in `lora_modules`, by its name."""
        return dict(entry.split("=", 1) for entry in self.lora_modules)

    @property
    def auto_layout(self) -> bool:
        return is_auto(self.layout)

    def token_budget_of(self, role: Role) -> int:
        """The budget that a worker in this role starts with and sizes its memory for. `auto` may lower it."""
        if role == "prefill":
            return self.prefill_token_budget
        return self.token_budget if isinstance(self.token_budget, int) else LARGEST_AUTO_BUDGET

    @property
    def forced_commits(self) -> tuple[int, int] | None:
        """The fewest and the most tokens that `tokens_per_pass` commits."""
        if self.tokens_per_pass is None:
            return None
        match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", self.tokens_per_pass)
        low, high = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= low <= high:
            raise ConfigError(
                f"--tokens-per-pass must be a count or a range such as 1-3, not {self.tokens_per_pass!r}"
            )
        return low, high


def _named_adapters(given: object) -> tuple[str, ...]:
    """Python may also give one NAME=PATH alone, or a mapping from names to paths."""
    if isinstance(given, Mapping):
        if unfit := [name for name in given if not isinstance(name, str) or "=" in name]:
            raise ConfigError(f"--lora-modules: {unfit[0]!r} cannot be an adapter's name")
        given = [f"{name}={path}" for name, path in given.items()]
    entries = tuple(given) if isinstance(given, list | tuple) else () if given is None else (given,)
    names = set()
    for entry in entries:
        name, _, path = entry.partition("=") if isinstance(entry, str) else ("", "", "")
        if not (name and path and name.isprintable()):
            raise ConfigError(f"--lora-modules takes NAME=PATH, not {entry!r}")
        if name in names:
            raise ConfigError(f"--lora-modules has the name {name!r} twice")
        names.add(name)
    return entries


def _check(name: str, value: object, annotation: Any, between: tuple[float, float] | None) -> None:
    if annotation == Sequence[str]:
        return  # `_named_adapters` has checked it
    if annotation == TokenBudget and not isinstance(value, int):
        if value is None or (isinstance(value, str) and value == "auto"):
            return
        raise ConfigError(f"{flag_of(name)} must be a whole number or auto, not {value!r}")
    if annotation == Speculation:
        if isinstance(value, str) and value in ("auto", "off"):
            return
        if type(value) is not int:
            raise ConfigError(f"{flag_of(name)} must be auto, off or a whole number, not {value!r}")
        annotation = int
    kinds = get_args(annotation) if type(None) in get_args(annotation) else (annotation,)
    if get_origin(kinds[0]) is Literal:
        if value not in get_args(kinds[0]) and type(value) not in kinds:
            choices = ", ".join(get_args(kinds[0]))
            raise ConfigError(f"{flag_of(name)} must be one of {choices}, not {value!r}")
        return
    if type(value) not in kinds and not (type(value) is int and float in kinds):
        raise ConfigError(f"{flag_of(name)} must be of type {kinds[0].__name__}, not {value!r}")
    if between and isinstance(value, int | float) and not between[0] <= value <= between[1]:
        raise ConfigError(f"{flag_of(name)} must be between {between[0]} and {between[1]}, not {value}")
