"""What the two ends of a link say, in the order in which they say it."""

from dataclasses import dataclass

from sangam.core.settings import Transport


@dataclass
class Open:
    token: str


@dataclass
class PoolInfo:
    """One of the sender's pools. `ipc_handle` maps it on the same machine."""

    pages: int
    ipc_handle: bytes | None
    ipc_offset: int


@dataclass
class SenderInfo:
    machine: str
    gpu: str | None
    pools: list[PoolInfo]
    pattern: PoolInfo
    seed: bytes  # of the pattern


@dataclass
class Use:
    """The receiver's choice. A group's first load is the test pattern."""

    transport: Transport


@dataclass
class StoreEntry:
    """Part of a process group's rendezvous."""

    key: str
    value: bytes


@dataclass
class Want:
    request: int
    attempt: int
    skipped: list[int]  # for each pool, how many of the request's first pages are not needed


@dataclass
class Layers:
    """These layers of a request are ready: to be read through IPC, or on their way in the group."""

    request: int
    attempt: int
    start: int
    stop: int
    pages: list[int]
    first_page: int = 0  # where `pages` begin among the request's
    last: bool = False  # nothing more follows for this request
    pool: int = 0  # which has the pages, and whose layers `start` and `stop` count
