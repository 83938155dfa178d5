"""The control plane's own messages. The Router's commands and the workers' reports travel beside them."""

from dataclasses import dataclass, field

from sangam.core.layout import Role
from sangam.core.scheduling.capacity import Capacity
from sangam.core.settings import Dtype, Settings, Transport
from sangam.models.lora.sources import AdapterSource
from sangam.models.spec import ModelSpec

# Raise this with any change to a message, here or in the `messages` of `core`, `transfer` or `weights`.
PROTOCOL = 12


@dataclass
class Hello:
    """A worker's first message. `protocol` and `token` must stay readable by every version."""

    protocol: int
    token: str
    role: Role = "colocated"
    host: str = ""
    pid: int = 0
    launch: int | None = None  # the id that the server gave a worker of its own


@dataclass
class Refused:
    reason: str


@dataclass
class Welcome:
    """The server's settings, and all that it has decided about the model."""

    settings: Settings
    token_limit: int
    spec: ModelSpec
    stop_ids: tuple[int, ...]
    tokenizer_digest: str | None
    commit: str | None  # of a model from the hub
    folder: str | None  # of a local model, with its symbolic links resolved
    tokenizer_commit: str | None = None  # of a --tokenizer from the hub
    chat_template: str | None = None  # the text of --chat-template, whose file only the server has
    merged: AdapterSource | None = None  # the adapter that MODEL names; the fields above are of its base
    adapters: tuple[AdapterSource, ...] = ()  # in the order of --lora-modules
    draft_digest: str | None = None  # of the adapter in the model's own folder
    sampler_source: str | None = None  # the text of --sampler-file, as it was at start-up


@dataclass
class Loading:
    progress: str


@dataclass
class Failed:
    reason: str


@dataclass
class Ready:
    capacity: Capacity
    device: str
    dtype: Dtype
    fingerprint: str
    kv_host: str
    kv_ports: list[int]  # one for each rank
    pids: list[int]  # likewise
    samplers: tuple[str, ...] = ()  # their names
    tensors: list[str] = field(default_factory=list)  # the names of all the model's
    arithmetic: str = ""  # the hardware and the libraries, on which the last bit of a result depends


@dataclass
class Accepted:
    """The worker is now part of the cluster."""


@dataclass
class Heartbeat:
    """A worker's sign of life. `steps` must rise while it is busy, and `received` always."""

    steps: int
    busy: bool
    free_pages: int
    received: int = 0  # messages that it has read and passed on
    compiling_s: float = 0.0  # spent so far on the grammar in hand
    shared_pages: tuple[int, int] = (0, 0)
    free_window_pages: int = 0  # in the pool of the sliding layers


LOADING_SILENCE_S = 300.0  # importing and compiling can keep the heartbeat's thread from running


def heartbeat_interval(worker_timeout: float) -> float:
    return min(worker_timeout / 4, 1.0)


@dataclass
class Ping:
    """Gives an idle worker something to read, so that its heartbeats' `received` must always rise."""


@dataclass
class NewGrammar:
    """Later commands name this grammar by `key`. None will name those of `forget` again."""

    key: str
    text: str
    forget: list[str]


@dataclass
class Draining:
    """The worker was asked to terminate."""


@dataclass
class Peer:
    """Where another worker's KV can be fetched."""

    worker: int
    host: str
    ports: list[int]  # one for each rank


@dataclass
class PeerGone:
    worker: int


@dataclass
class Linked:
    """How this worker now fetches the KV of `sender`. `transport` is None if none works."""

    sender: int
    transport: Transport | None
    failures: dict[Transport, str]  # those that were tried in vain, with the causes
    rank: int = 0  # each rank has a link to the same rank of the sender
