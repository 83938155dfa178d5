import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from oracle_requests import FOLDERS

from sangam.bench.load import Load
from sangam.bench.settings import LoadSettings
from sangam.bench.trace import Row, Trace
from sangam.cli import sangam
from sangam.cli.profile import timing
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.core.step import StepResult
from sangam.engine.startup import load
from sangam.models.checkpoint import open_checkpoint
from sangam.sim.fit import MIN_SAMPLES
from sangam.sim.profiles import read_profile
from sangam.sim.setup import Setup
from sangam.sim.simulation import simulate

GOLDEN = Path(__file__).parents[1] / "data" / "golden"


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def run(*arguments):
    result = CliRunner().invoke(sangam, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_profile_gathers_models_and_can_be_refitted(tmp_path):
    path = tmp_path / "cpu.json"
    flags = ("--device", "cpu", "--seconds", 0.2, "--max-model-len", 96, "--max-num-seqs", 4, "-o", path)
    run("profile", FOLDERS["tiny-dream"], *flags)
    run("profile", "--load-format", "dummy", "--dtype", "float32", *flags)
    profile = read_profile(path)
    assert list(profile.models) == ["tiny-dream", "demo"]
    assert profile.models["demo"].serve_flags == ("--dtype", "float32")
    assert profile.models["tiny-dream"].described.checkpoint(Settings()).spec.shifted
    works = [sample.work for sample in profile.models["demo"].samples]
    assert {(work.prefills > 0, work.decodes > 0) for work in works} >= {(True, False), (False, True)}
    assert all(work.decode_rows == 32 * work.decodes for work in works)

    edited = json.loads(path.read_text())
    edited["models"]["demo"]["step"]["decode_pair_s"] = 1.0
    path.write_text(json.dumps(edited))
    run("profile", "--refit", "-o", path)
    assert read_profile(path) == profile


def test_a_profile_with_few_slots_serves_a_simulation_with_many(tmp_path):
    path = tmp_path / "cpu.json"
    flags = ("--device", "cpu", "--seconds", 0.1, "--max-model-len", 96, "--max-num-seqs", 1)
    run("profile", FOLDERS["tiny-dream"], *flags, "-o", path)
    assert json.loads(run("simulate", "--profile", path, "--requests", 3, "--json"))["completed"] == 3


@pytest.mark.parametrize(
    ("model", "method"),
    [
        ("sdar-moe", "unmask"),
        ("fast-dllm", "unmask"),
        ("LLaDA2.2-tiny", "edit"),
        ("nemotron", "speculate"),
        ("diffusion-gemma", "denoise"),
    ],
)
def test_each_family_is_timed_and_simulated_with_its_own_method(model, method, tmp_path):
    folder, path = shutil.copytree(GOLDEN / model, tmp_path / model), tmp_path / "cpu.json"
    run("profile", folder, "--device", "cpu", "--seconds", 0.1, "--max-model-len", 96, "-o", path)
    shutil.rmtree(folder)  # the profile must be enough
    setup = Setup.choose(Settings(), str(path))
    usual = setup.usual_decoding()
    assert (usual.causal, usual.method) == (True, method)
    [note] = setup.notes
    assert note.endswith("Longer ones are extrapolated.")
    [profile] = read_profile(path).models.values()
    decodes = [sample.work for sample in profile.samples if sample.work.decodes]
    assert max(work.decode_rows / work.decodes for work in decodes) <= 2 * usual.block_length
    report = simulate(setup, Load(LoadSettings(requests=2, gen_length=32), Trace([Row(0, 40, 32)])))
    assert report.completed == 2


@pytest.mark.parametrize(("row_s", "most_s"), [(1e-5, 3.3), (2e-4, 3.6), (1e-2, 45)])
def test_the_steps_are_sized_to_the_time_and_progress_is_shown(monkeypatch, row_s, most_s):
    """By a clock that only the rows of a step advance. At the slowest, the fit's 20 steps need longer."""
    settings = Settings(model=str(FOLDERS["tiny-dream"]), device="cpu", max_model_len=512, max_num_seqs=8)
    checkpoint, now, lines = open_checkpoint(settings), [0.0], []
    loaded = load(settings, checkpoint, checkpoint.spec.vocab_size)

    def launch(step, after_kv):
        passes = step.passes.values()
        now[0] += row_s * sum(len(one.rows) for one in passes)
        tokens = [-(index > 1) for one in passes for index in range(len(one.candidates))]
        return SimpleNamespace(wait=lambda: StepResult(tokens))

    monkeypatch.setattr(loaded.runner, "launch", launch)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    samples = timing.StepTimer(loaded, checkpoint).time_phases(3, lines.append)
    assert 3 <= now[0] <= most_s
    assert len(samples) >= MIN_SAMPLES
    assert sum(" of 3 s: " in line for line in lines) >= 2
    assert any("a fit needs 20 steps" in line for line in lines) == (most_s > 6)
    assert any("raise --seconds" in line for line in lines) == (row_s > 1e-5)


def test_the_gpu_path_marks_steps_that_were_scheduled_ahead(monkeypatch):
    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = time.perf_counter()

        def synchronize(self):
            assert self.at

        def elapsed_time(self, later):
            return 1000 * (later.at - self.at)

    settings = Settings(device="cpu", max_model_len=64, max_num_seqs=3)
    checkpoint = open_checkpoint(settings)
    loaded = load(settings, checkpoint, checkpoint.spec.vocab_size)
    clock = timing._Clock(on_gpu=True)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(timing, "_Clock", lambda _: clock)
    began = time.perf_counter()
    samples = timing.StepTimer(loaded, checkpoint).time_phases(0.3, print)
    assert {sample.scheduled_ahead for sample in samples} == {True, False}
    assert 0.1 < sum(sample.seconds for sample in samples) <= samples[-1].end_s < time.perf_counter() - began


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seconds", "nan"], "--seconds must be above 0"),
        (["--link-speed", "0"], "--link-speed must be between"),
        (["-o", "missing/profile.json"], "cannot write the profile"),
        (["-o", "notes.txt"], "line 1 is not valid JSON"),
        (["--refit"], "cannot read the profile"),
        (["--max-model-len", "32"], "room for a block of 32"),
    ],
)
def test_bad_flags_are_refused(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match=message):
        run("profile", "--device", "cpu", *flags)
    assert (tmp_path / "notes.txt").read_text() == "mine"
