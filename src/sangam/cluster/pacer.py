"""Holds back streams' pieces while the front process is short of time, so that several passes share one."""

HOLD_S = 0.2  # the longest that a final token is held back
_SHARE = 0.75  # of a core, above which the event loop is short of time
_BURST_S = 0.02  # CPU time beyond that share which is only a burst


class Pacer:
    """Says whether the event loop's thread has lately used more than its share of a core.

    Writing a piece costs more than all the rest of a pass, and is the only cost that can be put off. Without
    this, streams would fill the loop, and new requests and workers' commands would wait behind them.
    """

    def __init__(self) -> None:
        self.behind = False
        self._excess_s = 0.0
        self._cpu_s, self._now = 0.0, 0.0

    def observe(self, cpu_s: float, now: float) -> None:
        """Take a reading of the thread's CPU time, and of the clock."""
        excess = self._excess_s + (cpu_s - self._cpu_s) - _SHARE * (now - self._now)
        self._excess_s = min(max(excess, 0.0), 2 * _BURST_S)  # capped, so that a long rush is soon forgotten
        self._cpu_s, self._now = cpu_s, now
        self.behind = self._excess_s > _BURST_S
