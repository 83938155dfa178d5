"""Every worker's steps as a Chrome trace, which Perfetto opens."""

import math
import time
from dataclasses import dataclass
from typing import Any

import msgspec

from sangam.cluster.members import Member
from sangam.cluster.spool import DocumentSpool
from sangam.core.messages import Stepped

FORMAT_VERSION = 1
_MAX_DRIFT = 1e-4  # between two hosts' clocks, in seconds a second

_encode = msgspec.json.Encoder().encode


@dataclass(slots=True)
class _Track:
    offset: float = math.inf  # from the worker's clock to the timeline's
    heard_at: float = 0.0
    end_us: int = 0
    load: dict[str, int] | None = None


class Timeline:
    """Writes the file of --timeline.

    Times count from now. Worker N is process N + 1, since viewers take process 0 for the kernel.
    """

    def __init__(self, path: str) -> None:
        self._began = time.monotonic()
        self._tracks: dict[int, _Track] = {}
        about = {"version": FORMAT_VERSION, "start_time": time.time()}
        # Some versions of Perfetto stop at the first key that they do not know, so the events come first.
        header = b'{"traceEvents":[\n' + _encode({"ph": "M", "name": "sangam", "pid": 1, "args": about})
        footer = b'\n],"otherData":' + _encode(about) + b"}\n"
        self.spool = DocumentSpool(path, "--timeline", header, footer)

    def stepped(self, member: Member, step: Stepped, now: float) -> None:
        track, now = self._track(member), now - self._began
        # A report can only be late, so the quickest one says best how the clocks differ.
        track.offset = min(now - step.ended_at, track.offset + _MAX_DRIFT * (now - track.heard_at))
        track.heard_at = now
        ended = step.ended_at + track.offset
        start_us = max(round(1e6 * (ended - step.seconds)), track.end_us)
        track.end_us = max(round(1e6 * ended), start_us)
        details = {
            "role": member.role,
            "prefills": len(step.prefills),
            "prefill_rows": step.prefill_rows,
            "decodes": len(step.decodes),
            "decode_rows": step.decode_rows,
            "tokens": step.tokens,
        }
        kind = "decode" if not step.prefills else "mixed" if step.decode_rows else "prefill"
        self._add(member, ph="X", name=kind, ts=start_us, dur=track.end_us - start_us, args=details)
        pages = member.ready.capacity.pages - member.free_pages if member.ready else 0
        load = {"deficit": step.deficit, "waiting_prefills": step.waiting, "kv_pages": pages}
        if load != track.load:
            track.load = load
            self._add(member, ph="C", name="load", ts=track.end_us, args=load)

    def left(self, member: Member, now: float) -> None:
        self._track(member)
        del self._tracks[member.id]
        cause = {"cause": member.cause_of_death}
        self._add(member, ph="i", name="exit", ts=round(1e6 * (now - self._began)), args=cause)

    def _track(self, member: Member) -> _Track:
        if member.id not in self._tracks:
            self._tracks[member.id] = _Track()
            name = f"worker {member.id} ({member.role}, {member.host})"
            for kind, text in (("process_name", name), ("thread_name", "steps")):
                self.spool.write_to_every_file(_event(member, ph="M", name=kind, args={"name": text}))
        return self._tracks[member.id]

    def _add(self, member: Member, **event: Any) -> None:
        self.spool.write(_event(member, **event))


def _event(member: Member, **event: Any) -> bytes:
    event["pid"] = event["tid"] = member.id + 1
    return b",\n" + _encode(event)
