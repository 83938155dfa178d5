"""Where results go: down a stream, or into a file from which a later run can resume."""

import fcntl
import json
import logging
import os
import re
import shutil
import stat
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any

from sangam.core.errors import ConfigError

logger = logging.getLogger(__name__)

Result = dict[str, Any]

ID_PREFIX = "batch_req_v1_"  # the version is that of the digest that follows
_LINE_START = f'{{"id":"{ID_PREFIX}'.encode()
_RESULT_ID = re.compile(f"{ID_PREFIX}([0-9a-f]{{32}})")


def _encode(result: Result) -> bytes:
    # ASCII only: some readers break lines at U+2028, and a lone surrogate has no UTF-8.
    return json.dumps(result, separators=(",", ":")).encode() + b"\n"


class ResultStream:
    """Writes results to a stream in the input's order, holding each back until those before it are out."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._held: dict[int, bytes] = {}
        self._written = 0
        self.on_terminal = stream.isatty()  # where they would tear a progress bar

    @property
    def backlog(self) -> int:
        return len(self._held)

    def answered(self, line_of: Mapping[str, int]) -> Collection[str]:
        return ()

    def begin(self) -> None:
        """A stream holds nothing of an earlier run."""

    def write(self, turn: int, result: Result) -> None:
        self._held[turn] = _encode(result)
        while self._written in self._held:
            self._stream.write(self._held.pop(self._written))
            self._written += 1
        self._stream.flush()

    def finish(self, line_of: Mapping[str, int]) -> None:
        """The results are in order already."""


class ResultFile:
    """Takes each result as it comes, so that a kill loses none, and is put in order at the end.

    `line_of` maps the key of each request of the input to its line.
    """

    backlog = 0
    on_terminal = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = self._open_alone(path)
        self.stale_path = path.with_name(f"{path.name}.stale")
        self._kept: dict[str, int] = {}  # offsets, by key
        self._stale: list[int] = []

    def close(self) -> None:
        self._file.close()

    def answered(self, line_of: Mapping[str, int]) -> Collection[str]:
        """The keys of this input that an earlier run answered. The file is not changed yet."""
        for offset, key, succeeded in self._scan():
            if succeeded and key in line_of:
                self._kept.setdefault(key, offset)
            elif succeeded:
                self._stale.append(offset)
        return self._kept.keys()

    def begin(self) -> None:
        """Drop the failures, which are tried again, and set aside what answers other requests."""
        if self._stale:
            with self.stale_path.open("ab") as aside:
                self._copy(self._stale, aside)
            logger.warning(
                "Moved %d old results to %s: their requests, the model or its flags have changed",
                *(len(self._stale), self.stale_path),
            )
        self._rewrite(list(self._kept.values()))

    def write(self, turn: int, result: Result) -> None:
        self._file.write(_encode(result))
        self._file.flush()

    def finish(self, line_of: Mapping[str, int]) -> None:
        places = sorted((line_of.get(key, sys.maxsize), offset) for offset, key, _ in self._scan())
        self._rewrite([offset for _, offset in places])

    def _open_alone(self, path: Path) -> IO[bytes]:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = not os.path.samestat(os.fstat(file.fileno()), path.stat())  # rewritten meanwhile
        except BlockingIOError:
            taken = True
        except OSError:  # some network file systems have no locks
            taken = False
        if taken:
            file.close()
            raise ConfigError(f"another sangam batch is writing to {self._path}")
        return file

    def _scan(self) -> Iterator[tuple[int, str, bool]]:
        """Each result's offset, its key and whether it succeeded."""
        self._file.seek(offset := 0)
        for number, raw in enumerate(self._file, 1):
            try:
                result = json.loads(raw)
                match, succeeded = _RESULT_ID.fullmatch(result["id"]), result["error"] is None
            except (ValueError, TypeError, KeyError, RecursionError):
                match = None
            if match:
                yield offset, match[1], succeeded
            # A kill tears the last line, and a power cut can leave zeros.
            elif not _LINE_START.startswith(raw.strip(b"\0 \t\r\n")[: len(_LINE_START)]):
                raise ConfigError(
                    f"line {number} of {self._path} is not a result of sangam batch: "
                    "choose another --output, or delete that file"
                )
            offset += len(raw)

    def _rewrite(self, offsets: list[int]) -> None:
        """Leave only the lines at these offsets. A kill meanwhile leaves the file as it was."""
        if not offsets:
            self._file.truncate(0)
            return
        draft_path = self._path.with_name(f".{self._path.name}.rewriting")
        with ExitStack() as on_failure:
            draft = on_failure.enter_context(self._open_alone(draft_path))
            on_failure.callback(draft_path.unlink, missing_ok=True)
            draft.truncate(0)
            shutil.copymode(self._path, draft_path)
            self._copy(offsets, draft)
            draft_path.replace(self._path)
            on_failure.pop_all()
        self._file.close()
        self._file = draft

    def _copy(self, offsets: list[int], target: IO[bytes]) -> None:
        for offset in offsets:
            self._file.seek(offset)
            target.write(self._file.readline().rstrip() + b"\n")
        target.flush()
        os.fsync(target.fileno())


Results = ResultStream | ResultFile


@contextmanager
def open_results(output: str, source: os.stat_result) -> Iterator[Results]:
    """`-` is standard output. `source` identifies the input."""
    stdout = os.fstat(sys.stdout.fileno())
    target = stdout if output == "-" else os.stat(output) if os.path.exists(output) else None
    if target and stat.S_ISREG(target.st_mode) and os.path.samestat(target, source):
        raise ConfigError("the results would overwrite the input: choose another --output")
    if output in ("-", "/dev/stdout"):
        yield ResultStream(sys.stdout.buffer)
    elif target and not stat.S_ISREG(target.st_mode):
        with open(output, "wb") as stream:
            yield ResultStream(stream)
    else:
        with closing(ResultFile(Path(output).resolve())) as file:
            if file.stale_path.exists() and os.path.samestat(file.stale_path.stat(), source):
                raise ConfigError(f"{file.stale_path} is kept for old results: choose another --output")
            yield file
