"""The wheel works by itself, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def output_of(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that holds the installed wheel and nothing else."""
    wheels, site = tmp_path_factory.mktemp("wheels"), tmp_path_factory.mktemp("site")
    output_of([*PIP, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", wheels, CHECKOUT])
    (wheel,) = wheels.glob("sangam_serve-*.whl")
    output_of([*PIP, "install", "--no-deps", "--no-index", "--target", site, wheel])
    return site


@pytest.fixture
def run_installed(site, tmp_path):
    # PYTHONPATH comes before the editable install, and worker processes inherit it.
    environment = {**os.environ, "PYTHONPATH": str(site)}
    return lambda *command: output_of(command, cwd=tmp_path, env=environment)


def test_the_installed_copy_loads_its_own_workload(site, run_installed):
    code = "from sangam.bench import trace; print(trace.__file__); print(len(trace.load_workload('arxiv')))"
    module, rows = run_installed(sys.executable, "-c", code).splitlines()
    assert Path(module).is_relative_to(site)
    assert rows == "4032"


def test_the_installed_command_generates_with_its_own_demo(site, run_installed):
    command = [site / "bin" / "sangam", "generate", "Tell a story about Leo the fox."]
    assert "red fox" in run_installed(*command)

    # It fails without the installed weights, so it was not the checkout's that answered.
    demo = site / "sangam" / "data" / "demo"
    hidden = demo.rename(demo.with_name("hidden"))
    try:
        with pytest.raises(AssertionError, match="demo"):
            run_installed(*command)
    finally:
        hidden.rename(demo)


def test_the_wheel_carries_its_licence_and_type_marker(site):
    (licence,) = site.glob("sangam_serve-*.dist-info/licenses/LICENSE")
    assert "Apache License" in licence.read_text()
    assert (site / "sangam" / "py.typed").exists()
