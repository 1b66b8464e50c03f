"""How the commands end when something is wrong."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tidnorm.cli import main

# The failure comes when the interpreter flushes its output, so it takes a process of its own.
PRINTING = "from tidnorm.cli.ending import errors_explained\nwith errors_explained(): print('label')"


@pytest.fixture
def ending(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def status_and_message(*arguments):
        monkeypatch.setattr(sys, "argv", ["tidnorm", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, capsys.readouterr().err

    return status_and_message


def print_to(output):
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    command = [sys.executable, "-c", PRINTING]
    ended = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True, env=environment)
    return ended.returncode, ended.stderr


def test_control_characters_in_a_message_stay_text(ending):
    status, message = ending("compare", "\x1b[2J.csv")
    assert (status, message.partition(" does not exist")[0]) == (1, "tidnorm: \\x1b[2J.csv")


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [(KeyboardInterrupt, 130, "Interrupted."), (MemoryError, 1, "Out of memory")],
)
def test_a_fault_while_reading_is_told(fault, status, message, ending, monkeypatch):
    def read_dataset(*arguments, **options):
        raise fault

    monkeypatch.setattr("tidnorm.experiments.plan.read_dataset", read_dataset)
    found, printed = ending("compare", "data.csv")
    assert (found, printed.startswith(f"tidnorm: {message}")) == (status, True)


@pytest.mark.parametrize("command", ["predict", "diagnose", "export"])
@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("out", "Pass one of its models, such as out/models/ln-post-0"),
        ("out/models", "Pass one of its models, such as out/models/ln-post-0"),
        ("out/models/typo", "is not a folder"),
        ("empty", "holds no model"),
    ],
)
def test_a_folder_that_is_no_model_is_named(command, folder, message, ending):
    Path("empty").mkdir()
    Path("out/models/ln-post-0").mkdir(parents=True)
    Path("out/models/ln-post-0/task.json").touch()
    status, printed = ending(command, folder, "file")
    assert (status, message in printed.replace(os.sep, "/")) == (1, True)


def test_a_closed_pipe_ends_the_command_in_silence():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        assert print_to(pipe) == (1, "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_output_to_a_full_disk_is_one_message():
    with Path("/dev/full").open("w") as full:
        assert print_to(full) == (1, "tidnorm: Cannot write the output: No space left on device.\n")
