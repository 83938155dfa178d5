"""The files behind --request-log and --timeline, on disks that fail."""

import errno
import json
import os
import re
import sys
import threading
import time
from pathlib import Path

import pytest
from servers import wait_until

from sangam.cluster import spool
from sangam.cluster.members import Member
from sangam.cluster.spool import LineSpool
from sangam.cluster.timeline import Timeline
from sangam.core.errors import ConfigError
from sangam.core.messages import Stepped


@pytest.fixture
def pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    return str(tmp_path / "pipe")


def test_lines_are_appended_even_after_one_that_was_cut_short(tmp_path):
    (tmp_path / "log").write_bytes(b"one\ntw")
    with LineSpool(str(tmp_path / "log"), "--log") as log:
        log.write(b"three\n")
    assert (tmp_path / "log").read_bytes() == b"one\ntw\nthree\n"


def test_a_full_disk_leaves_no_part_of_a_line(tmp_path, monkeypatch):
    path, write = tmp_path / "log", os.write

    def write_within_six_bytes(file, data):
        if threading.current_thread().name != "sangam-spool":
            return write(file, data)
        if not (room := 6 - os.fstat(file).st_size):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, data[:room])

    path.write_bytes(b"one\n")
    with LineSpool(str(path), "--log") as log:
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", write_within_six_bytes)
            log.write(b"two\n")
            wait_until(lambda: log.dropped, "the line to be dropped")
        log.write(b"three\n")
    assert (path.read_bytes(), log.dropped) == (b"one\nthree\n", 1)


def test_a_stuck_file_holds_a_bounded_backlog_and_counts_the_rest(pipe):
    line, count = b"x" * 1023 + b"\n", 4 * spool.MAX_BACKLOG_BYTES // 1024
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        os.set_blocking(reader.fileno(), True)
        with LineSpool(pipe, "--log") as log:
            for _ in range(count):
                log.write(line)
            kept = count - log.dropped
            assert 0 < kept * len(line) <= 2 * spool.MAX_BACKLOG_BYTES + 2**20  # one more is being written
            assert reader.read(kept * len(line)) == kept * line
        assert reader.read() == b""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_idle_spool_never_wakes(tmp_path):
    def slept_throughout():
        before = wakings()
        time.sleep(0.5)
        return wakings() == before

    def wakings():
        return re.findall("ctxt_switches.*", Path(f"/proc/self/task/{thread.native_id}/status").read_text())

    others = set(threading.enumerate())
    with LineSpool(str(tmp_path / "log"), "--log") as log:
        [thread] = set(threading.enumerate()) - others
        log.write(b"one\n")
        wait_until((tmp_path / "log").read_bytes, "the line")
        assert any(slept_throughout() for _ in range(5))


def test_a_pipe_without_a_reader_is_refused_rather_than_waited_for(pipe):
    with pytest.raises(ConfigError, match="nothing reads"):
        LineSpool(pipe, "--log")


def test_a_timeline_needs_a_regular_file():
    with pytest.raises(ConfigError, match=r"--timeline .* not a regular file"):
        Timeline(os.devnull)


def test_a_timeline_lines_up_workers_whatever_their_clocks_and_delays(tmp_path):
    timeline, now = Timeline(str(tmp_path / "steps.json")), time.monotonic()
    with timeline.spool:
        for id, clock in enumerate((5e5, -70)):
            member = Member(id, "decode", launched=False, host='a"host')
            for ended, delay in ((1, 0), (2, 0.5 * id), (3, 0)):
                timeline.stepped(member, Stepped(0.25, [], [7], ended_at=clock + ended), now + ended + delay)
    trace = json.loads((tmp_path / "steps.json").read_text())
    steps = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    assert [step["ts"] - steps[0]["ts"] for step in steps] == pytest.approx([0, 1e6, 2e6] * 2, abs=1000)
    assert [step["dur"] for step in steps] == pytest.approx([250_000] * 6, abs=1)
    assert trace["otherData"]["version"] == 1
