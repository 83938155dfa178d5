"""Real `sangam serve` processes for tests."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
import psutil

T = TypeVar("T")

SANGAM = [sys.executable, "-m", "sangam"]
# Stands in for the bundled model, so that training that one again changes no test.
TINY_LLADA = [
    str(Path(__file__).parent / "data" / "oracle" / "tiny-llada"),
    *("--served-model-name", "demo", "--max-default-gen-length", "256"),
]
PATIENCE_S = 120  # only ends a test that would hang; it says nothing about speed
START_POLL_S = 0.1  # asking more often takes processor time from the workers that are starting
_SHOWN_LOG = 4000  # characters, beside a failure


def free_port() -> int:
    """A port left in TIME_WAIT: a server can ask for it, but the kernel gives it to no other test."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return probe.getsockname()[1]


def wait_until(condition: Callable[[], T], what: str, interval_s: float = 0.02) -> T:
    """Poll until `condition` returns something true, and return that. A long wait polls less often."""
    began = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - began) > PATIENCE_S:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(max(interval_s, min(waited / 20, START_POLL_S)))
    return result


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """The environment for a child: no key of the developer's, and no way to the real hub."""
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("SANGAM_API_KEY", "HF_TOKEN")
    }
    return inherited | {"HF_HUB_OFFLINE": "1"} | dict(extra or {})


class Server:
    """`with Server("--page-size", 16) as server:` gives one that is ready, and stops it afterwards.

    It serves `TINY_LLADA` unless the first argument is a model, on the CPU unless they name a device.
    """

    def __init__(self, *arguments: object, env: Mapping[str, str] | None = None, wait: bool = True) -> None:
        if not arguments or str(arguments[0]).startswith("--"):
            arguments = (*TINY_LLADA, *arguments)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = httpx.Client(base_url=self.url, timeout=PATIENCE_S, trust_env=False)
        self._folder = tempfile.TemporaryDirectory(prefix="sangam-server-")
        self._log_path = Path(self._folder.name) / "log"
        self._final_log: str | None = None
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*SANGAM, "serve", "--port", str(self.port), "--device", "cpu", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=environment(env),
            )
        if wait:
            try:
                wait_until(lambda: self.health() == 200, "the server to be ready", START_POLL_S)
            except BaseException as error:
                self.__exit__(None, error, None)
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.stop()
        if error is not None:
            error.add_note(self.log[-_SHOWN_LOG:])

    @property
    def log(self) -> str:
        """Standard output and error so far."""
        return self._log_path.read_text(errors="replace") if self._final_log is None else self._final_log

    def health(self) -> int | None:
        """The status of /health, or None while nothing listens."""
        if self.process.poll() is not None:
            raise RuntimeError(f"the server exited with status {self.process.returncode}")
        try:
            return self.client.get("/health").status_code
        except httpx.TransportError:
            return None

    def refuses_connections(self) -> bool:
        try:
            socket.create_connection(("127.0.0.1", self.port)).close()
        except ConnectionError:
            return True
        return False

    def cluster(self) -> dict[str, Any]:
        return self.client.get("/cluster").raise_for_status().json()

    def is_idle(self) -> bool:
        """Whether no request is left and every page is free."""
        status = self.cluster()
        pages_free = all(
            worker[f"free_{pool}"] == worker[f"total_{pool}"]
            for worker in status["workers"]
            for pool in ("pages", "window_pages")
        )
        return pages_free and status["pending"] == status["active"] == 0

    def stop(self) -> int:
        """Ask the server to stop, kill whatever is left of it, and return its exit status."""
        if self._final_log is None:
            self.client.close()
            if self.process.poll() is None:
                children = psutil.Process(self.process.pid).children(recursive=True)
                self.process.terminate()
                try:
                    self.process.wait(30)
                except subprocess.TimeoutExpired:
                    self.process.kill()
                for child in children:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
            self._final_log = self.log
            self._folder.cleanup()
        return self.process.wait()
