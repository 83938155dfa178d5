"""Files that a thread writes, so that a slow or full disk costs records and never holds up a request."""

import contextlib
import errno
import logging
import os
import stat
import threading
from abc import ABC, abstractmethod
from typing import Self

from sangam.core.errors import ConfigError

logger = logging.getLogger(__name__)

MAX_BACKLOG_BYTES = 8 * 2**20
_GATHER_S = 0.1  # so that a busy server makes few writes
_CLOSE_TIMEOUT_S = 2.0


class Spool(ABC):
    """A log file with a bounded queue and a thread that writes it.

    Each record reaches the file whole, or is counted in `dropped`. A rotated file is begun again.
    """

    def __init__(self, path: str, flag: str) -> None:
        self.flag = flag
        self.dropped = 0
        self.path = path
        try:
            self._file = self._open()
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise ConfigError(f"cannot write {flag} {path!r}: {reason}") from None
        self._lock = threading.Lock()
        self._backlog: list[bytes] = []
        self._backlog_bytes = 0
        self._warned = False
        self._wanted = threading.Event()  # the thread sleeps on this, so an idle server stays asleep
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sangam-spool", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._wanted.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def write(self, record: bytes) -> None:
        with self._lock:
            if self._backlog_bytes + len(record) <= MAX_BACKLOG_BYTES:
                if not self._backlog:
                    self._wanted.set()
                self._backlog.append(record)
                self._backlog_bytes += len(record)
                return
        self._drop(1, "the disk is too slow")

    def reopen(self) -> None:
        """Look now, and not only at the next record, whether the file has been rotated."""
        self._wanted.set()

    @abstractmethod
    def _open(self) -> int: ...

    def _was_rotated(self) -> bool:
        return not (os.path.exists(self.path) and os.path.samestat(os.stat(self.path), os.fstat(self._file)))

    @abstractmethod
    def _store(self, records: bytes) -> None:
        """If this raises, it has left the file as it was, as far as it could."""

    def _run(self) -> None:
        closing = False
        while not closing:
            self._wanted.wait()
            self._closing.wait(_GATHER_S)
            with self._lock:
                self._wanted.clear()
                closing = self._closing.is_set()
                records, self._backlog, self._backlog_bytes = self._backlog, [], 0
            try:
                if self._was_rotated():
                    rotated, self._file = self._file, self._open()
                    os.close(rotated)
                if records:
                    self._store(b"".join(records))
                    self._warned = False
            except OSError as error:
                self._drop(len(records), error.strerror)
            except MemoryError:
                self._drop(len(records), "out of memory")
        os.close(self._file)

    def _drop(self, count: int, reason: str | None) -> None:
        with self._lock:
            self.dropped += count
            warned, self._warned = self._warned, True
        if not warned:
            logger.warning("%s is losing records: %s", self.flag, reason)

    def _open_with(self, flags: int) -> int:
        try:
            # Opening a pipe that has no reader would wait for ever.
            file = os.open(self.path, os.O_CREAT | os.O_NONBLOCK | flags, 0o666)
        except OSError as error:
            if error.errno == errno.ENXIO:
                raise OSError(error.errno, "it is a socket, or a pipe that nothing reads") from None
            raise
        os.set_blocking(file, True)
        return file


def _write_all(file: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(file, rest) :]


class LineSpool(Spool):
    """Appends lines to a file or a pipe."""

    def _open(self) -> int:
        file = self._open_with(os.O_WRONLY | os.O_APPEND)
        if os.fstat(file).st_size:
            with contextlib.suppress(OSError), open(self.path, "rb") as earlier:
                earlier.seek(-1, os.SEEK_END)
                if earlier.read(1) != b"\n":
                    os.write(file, b"\n")
        return file

    def _store(self, records: bytes) -> None:
        size = os.fstat(self._file).st_size
        try:
            _write_all(self._file, records)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._file, size)
            raise


class DocumentSpool(Spool):
    """Replaces a file, and keeps `footer` after its last record, so that it is whole after a kill."""

    def __init__(self, path: str, flag: str, header: bytes, footer: bytes) -> None:
        self._header, self._footer = header, footer
        super().__init__(path, flag)

    def write_to_every_file(self, record: bytes) -> None:
        """Write a record that each later file begins with too."""
        self._header += record
        self.write(record)

    def _open(self) -> int:
        file, header = self._open_with(os.O_RDWR | os.O_TRUNC), self._header
        try:
            if not stat.S_ISREG(os.fstat(file).st_mode):
                raise OSError(errno.EINVAL, "it is not a regular file")
            _write_all(file, header + self._footer)
        except BaseException:
            os.close(file)
            raise
        self._end = len(header)
        return file

    def _was_rotated(self) -> bool:
        """Truncation counts too. Just before a write it leaves the right size, but zeros at the start."""
        return (
            super()._was_rotated()
            or os.fstat(self._file).st_size != self._end + len(self._footer)
            or os.pread(self._file, 1, 0) != self._header[:1]
        )

    def _store(self, records: bytes) -> None:
        os.lseek(self._file, self._end, os.SEEK_SET)
        try:
            _write_all(self._file, records + self._footer)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._file, self._end + len(self._footer))
                os.pwrite(self._file, self._footer, self._end)
            raise
        self._end += len(records)
