"""How a server's or a worker's process is set up, and how it ends."""

import gc
import os
import signal
import sys
import threading
import traceback
from typing import NoReturn

from sangam.cluster.logs import drain_output, unblock_output
from sangam.core.errors import SangamError


def guard_process() -> None:
    """From now on, no log blocks this process, and an uncaught exception in any thread ends it.

    An executor keeps its tasks' exceptions from this, so work that nobody awaits needs a plain thread.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # it is meant for the server's logs, whoever else gets it
    unblock_output()
    threading.excepthook = lambda death: _die(death.exc_value)
    sys.excepthook = lambda _, error, __: _die(error)


def shorten_spinning() -> None:
    """Have OpenMP's threads sleep soon when they wait. It reads this setting as torch is imported.

    By default they spin for milliseconds, which each operation then loses if another program has a core.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def tune_for_steps() -> None:
    """Call this once a rank has loaded its model."""
    gc.freeze()  # a full collection over torch's objects would stall a step
    sys.setswitchinterval(0.0005)  # the steps and the I/O threads must not keep each other waiting


def cause_of_failure(error: Exception) -> str:
    """The error as one line, for the server. An unexpected one also has its traceback printed."""
    if not isinstance(error, SangamError):
        traceback.print_exception(error)
    return " ".join(str(error).split()) or repr(error)


def exit_now(status: int, message: str = "") -> NoReturn:
    """End the process from any thread. Tearing down CUDA or a process group in good order can hang."""
    try:
        sys.stderr.write(message)
        drain_output()
    finally:
        os._exit(status)


def _die(error: BaseException | None) -> NoReturn:
    message = "sangam: error: a thread died, and there is too little memory to say why\n"
    try:
        thread, cause = threading.current_thread().name, "".join(traceback.format_exception(error))
        message = f"Process {os.getpid()} ends, because its thread {thread} died:\n{cause}"
    finally:
        exit_now(1, message)
