"""Runs a command on a real pseudo-terminal."""

import os
import re
import select
import subprocess
import sys
import termios
import time
from typing import Self

from servers import PATIENCE_S, environment

# Opening a terminal makes it the session's own, so that Ctrl-C sends a signal.
# Tests that run as a background job inherit that signal ignored, so it is restored.
_ADOPT = """
import os, signal, sys
os.close(os.open(os.ttyname(0), os.O_RDWR))
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])
"""
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r")


def without_controls(output: str) -> str:
    return _CONTROL.sub("", output)


class Terminal:
    def __init__(self, command: list[str], rows: int = 24, columns: int = 400) -> None:
        self._master, slave = os.openpty()
        termios.tcsetwinsize(slave, (rows, columns))
        self._unread = b""
        overrides = ("NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES")
        inherited = {name: value for name, value in environment().items() if name not in overrides}
        self.process = subprocess.Popen(
            [sys.executable, "-c", _ADOPT, *command],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env=inherited | {"TERM": "xterm-256color", "PYTHONUTF8": "1"},
            start_new_session=True,
        )
        os.close(slave)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def type(self, keys: str) -> None:
        os.write(self._master, keys.encode())

    def read_until(self, text: str) -> str:
        """Everything that was written up to the next `text`, control codes included."""
        deadline = time.monotonic() + PATIENCE_S
        while text.encode() not in self._unread:
            try:
                if not select.select([self._master], [], [], max(0, deadline - time.monotonic()))[0]:
                    raise TimeoutError
                self._unread += os.read(self._master, 65536)
            except OSError as error:
                raise AssertionError(f"{text!r} never came after {self._unread[-2000:]!r}") from error
        before, found, self._unread = self._unread.partition(text.encode())
        return (before + found).decode()
