import shutil
import socket
import subprocess
import sys
from dataclasses import fields
from importlib.metadata import version

import pytest
from oracle_requests import FOLDERS, request_fields, sample_cases
from servers import PATIENCE_S, SANGAM, environment

from sangam.core.settings import Settings, flag_of


def run(*arguments, command=SANGAM):
    return subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        env=environment(),
        timeout=PATIENCE_S,
    )


def assert_one_line(result, cause):
    assert result.returncode != 0
    assert result.stdout == ""
    [line] = result.stderr.splitlines()
    assert line.startswith("sangam: error: ")
    assert cause in line


def test_generate_prints_only_the_reply():
    case = next(case for case in sample_cases("tiny-llada") if len(case["messages"]) == 1)
    flags = [part for name, value in request_fields(case).items() for part in (flag_of(name), value)]
    flags += ["--model", FOLDERS["tiny-llada"], "--device", "cpu"]
    result = run("generate", case["messages"][0]["content"], *flags)
    assert (result.returncode, result.stdout) == (0, case["text"] + "\n")


def test_version_is_that_of_the_distribution():
    assert run("--version").stdout == f"sangam {version('sangam-serve')}\n"


def test_every_setting_is_a_flag():
    words = run("batch", "--help").stdout.split()
    assert all(flag_of(setting.name) in words for setting in fields(Settings))


def test_the_list_of_commands_cuts_no_summary_short():
    commands = run("--help").stdout.partition("Commands:")[2].strip().splitlines()
    assert len(commands) > 1
    assert [line for line in commands if line.endswith("...")] == []


@pytest.mark.parametrize("arguments", [["--help"], ["serve", "--help"], ["serve", "--token-budget", 0]])
def test_help_and_wrong_flags_import_nothing_heavy(arguments):
    report = run(*arguments, command=[sys.executable, "-X", "importtime", "-m", "sangam"]).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "fastapi"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["srve"], "srve"),
        (["serve", "--prot", 1], "--prot"),
        (["serve", "--port", 70000], "--port"),
        (["serve", "--cache", "most"], "--cache"),
        (["serve", "--token-budget", "many\nlines"], "--token-budget"),
        (["serve", "--page-size", 3], "--page-size"),
        (["serve", "--threshold", "nan"], "--threshold"),
        (["serve", "--threshold", 0.5, "--steps", 8], "--threshold and --steps"),
        (["serve", "--api-key", ""], "--api-key"),
        (["serve", "--port", 0, "/no/such\nfolder"], "not a folder"),
        (["serve", "--port", 0, "owner/unknown"], "owner/unknown"),
        (["generate"], "PROMPT"),
        (["generate", "\udcff"], "not valid Unicode"),
        (["generate", "Hello", "--model", "/no/such/folder"], "/no/such/folder"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause):
    assert_one_line(run(*arguments), cause)


def test_a_busy_port_is_reported_before_the_model_is_read():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_one_line(run("serve", "/no/such/folder", "--port", port), f"port {port}")


def test_a_worker_that_cannot_load_ends_the_server(tmp_path):
    folder = shutil.copytree(
        FOLDERS["tiny-llada"], tmp_path / "model", ignore=shutil.ignore_patterns("model-*")
    )
    result = run("serve", folder, "--port", 0, "--device", "cpu")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "safetensors" in result.stderr.splitlines()[-1]
