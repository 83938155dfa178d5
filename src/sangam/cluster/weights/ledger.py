"""The front process's record of which weights the workers hold."""

import secrets
from collections.abc import Collection

from sangam.cluster.members import Member
from sangam.cluster.weights.messages import FromFolder
from sangam.core.errors import RequestError
from sangam.text.checks import check_unicode

_MAX_VERSION_LENGTH = 256


class Ledger:
    """From the first write until an update is whole, its tensors count as missing."""

    def __init__(self) -> None:
        self.version = "0"
        self.stamp = ""  # tells one update's weights from another's, whatever their versions are called
        self.folder: FromFolder | None = None  # the latest that the weights came from, if not the model's
        self.names: set[str] = set()  # of all the model's tensors
        self.unsaved: set[str] = set()  # tensors that are no longer those of the folder
        self.missing: set[str] = set()  # tensors that no worker may serve
        self.cause = ""  # of their being so
        self.stale: dict[Member, set[str]] = {}  # late workers, and the unsaved tensors that each lacks
        self._count = 0  # of updates. It also keeps ahead of any number that one was given as its version

    def next_version(self, given: str | int | None) -> str:
        if given is None:
            return str(self._count + 1)
        if type(given) not in (str, int) or not 0 < len(str(given)) <= _MAX_VERSION_LENGTH:
            raise RequestError(
                f"`weight_version` must be an integer, or 1 to {_MAX_VERSION_LENGTH} characters",
                "weight_version",
            )
        check_unicode(str(given), "weight_version")  # every reply would repeat it
        return str(given)

    def lose(self, names: set[str], cause: str) -> None:
        for lacking in (self.missing, self.unsaved, *self.stale.values()):
            lacking |= names
        self.cause = cause

    def commit(
        self, workers: Collection[Member], names: set[str], version: str, folder: FromFolder | None
    ) -> list[Member]:
        """Note that `workers` have written these tensors. Returns those that are no longer stale."""
        self.missing -= names
        self.version, self.stamp = version, folder.stamp if folder else secrets.token_hex(16)
        self._count = max(self._count + 1, int(version) if version.isdecimal() else 0)
        if folder:
            self.folder, self.unsaved = folder, set()
        for worker in self.stale.keys() & workers:
            self.stale[worker] -= names
        current = [worker for worker, lacking in self.stale.items() if worker.state != "stale" or not lacking]
        for worker in current:
            del self.stale[worker]
        return current
