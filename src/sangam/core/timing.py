"""Splits each request's time in the cluster into five parts, for the server and the simulator alike.

All times are read from the Router's clock, and only a step's length from a worker's, so clocks may differ.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sangam.core.messages import Command, Decode, Fetch, Prefill, Stepped
from sangam.core.request.policies import is_refresh
from sangam.core.request.state import RequestState


@dataclass(slots=True)
class Timings:
    """Seconds, each summed over a request's turns. Together they are its time in the cluster."""

    prefill_queue_s: float = 0.0  # in the Router's queue or a Batcher, or lost with a worker
    prefill_s: float = 0.0  # in the steps that ran its prefills
    transfer_s: float = 0.0  # moving its KV, beyond what the prefill hid
    decode_queue_s: float = 0.0  # after a hand-off, waiting for a receiver and for a first step there
    decode_s: float = 0.0  # decoding, which includes others' prefills in the same steps

    def as_dict(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in PARTS}

    @classmethod
    def mean(cls, several: Sequence["Timings"]) -> "Timings":
        if len(several) == 1:
            return several[0]
        return cls(*(sum(getattr(one, name) for one in several) / len(several) for name in PARTS))


PARTS = tuple(Timings.__dataclass_fields__)


@dataclass(slots=True)
class _Account:
    state: RequestState
    counted_to: float  # the time up to which `timings` is complete
    timings: Timings = field(default_factory=Timings)
    # Of the current turn:
    handed_off: bool = False  # and has not decoded since
    prefilled: bool = False
    in_transfer: bool = False

    def take(self, now: float) -> float:
        elapsed, self.counted_to = now - self.counted_to, now
        return elapsed


class Timekeeper:
    """Keeps each request's Timings. Give it each command as it is sent, and each `Stepped` as it comes."""

    def __init__(self) -> None:
        self._accounts: dict[int, _Account] = {}

    def begin(self, request: int, state: RequestState, now: float) -> None:
        """Call this before `Router.submit`, with the same state."""
        self._accounts[request] = _Account(state, now)

    def sent(self, command: Command, now: float) -> None:
        match command:
            case Prefill():
                account = self._accounts[command.request]
                account.handed_off = command.hand_off
                account.prefilled = account.in_transfer = False
            case Fetch():
                account = self._accounts[command.request]
                account.in_transfer = True
                if account.prefilled:
                    account.timings.decode_queue_s += account.take(now)
            case Decode():
                account = self._accounts[command.request]
                account.in_transfer = False
                account.timings.transfer_s += account.take(now)

    def stepped(self, step: Stepped, now: float) -> None:
        for request in step.prefills:
            if account := self._accounts.get(request):
                elapsed = account.take(now)
                running = min(elapsed, step.seconds)
                account.timings.prefill_s += running
                account.timings.prefill_queue_s += elapsed - running
                account.prefilled = True
        for request in step.decodes:
            if account := self._accounts.get(request):
                elapsed = running = now - account.counted_to  # `take`, without a call for every pass
                account.counted_to = now
                if account.handed_off:
                    account.handed_off = False
                    running = min(elapsed, step.seconds)
                    account.timings.decode_queue_s += elapsed - running
                account.timings.decode_s += running

    def end(self, request: int, now: float) -> Timings:
        """The request's Timings. If it is unfinished, the time since its last step counts as waiting."""
        account = self._accounts.pop(request)
        timings, state, rest = account.timings, account.state, account.take(now)
        if state.finish_reason is not None:
            if timings.decode_s:
                timings.decode_s += rest
            else:
                timings.prefill_s += rest
        elif not account.prefilled or is_refresh(state, state.passes):
            timings.prefill_queue_s += rest
        elif account.in_transfer:
            timings.transfer_s += rest
        elif account.handed_off:
            timings.decode_queue_s += rest
        else:
            timings.decode_s += rest
        return timings
