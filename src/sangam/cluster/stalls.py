"""Finds the KV transfers that have taken too long."""

import logging
from collections.abc import Iterable, Iterator

from sangam.core.routing.routed_request import RoutedRequest

logger = logging.getLogger(__name__)


class TransferWatch:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._since: dict[tuple[int, int], float] = {}  # when each was first seen, by request and attempt

    def restart(self) -> None:
        self._since.clear()

    def overdue(self, transfers: Iterable[RoutedRequest], now: float) -> Iterator[tuple[int, int, int]]:
        """The request, attempt and receiver of each. Giving one up may begin a new attempt of the next."""
        # Requests that grew meanwhile can leave a receiver without pages, which is no fault of the link.
        reqs, seen = [req for req in transfers if not req.awaits_pages], self._since
        self._since = {(req.id, req.attempt): seen.get((req.id, req.attempt), now) for req in reqs}
        for req in reqs:
            if req.receiver and now - seen.get((req.id, req.attempt), now) > self._timeout:
                logger.warning("KV did not reach worker %d within %g s", req.receiver.id, self._timeout)
                yield req.id, req.attempt, req.receiver.id
