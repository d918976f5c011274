"""Help, mistakes and the shipped flagfiles."""

import pytest

from distdispatch.cli.main import COMMANDS
from distdispatch.recipes import BUILT_IN
from tests.processes import ROOT, python


def test_help_plan_and_feeding_load_no_tensorflow():
    code = f"""
import sys
import distdispatch as dd
from distdispatch.cli.main import main
assert not any(main([command, "--help"]) for command in {list(COMMANDS)})
assert main(["plan", "--weights=a=1,b=2"]) == 0
assert list(dd.Feeder(dd.slices([[1, 2]], epochs=1)))
assert "tensorflow" not in sys.modules and "keras" not in sys.modules
"""
    shown = python("-c", code).stdout
    assert all(word in shown for word in (*BUILT_IN, "--local_workers", "--on_conflict"))


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("rnu", "'run'"),
        ("run digts", "'digits'"),
        ("run --stpes=3", "'--steps'"),
        ("run --steps=many", "--steps=many"),
        ("run --engine=eager", "py_function"),
        ("run --policy=cycel", "'cycle'"),
        ("run --devices=two", "GPU:0,GPU:1"),
        ("run job.py", "job.py:FUNCTION"),
        ("run jbo.py:job", "job.py"),
        ("--flagfile=jb.py", "job.py"),
        ("plan", "--weights is missing"),
        ("plan --weights=a=1,a=2", "'a' twice"),
        ("plan --weights=a=-1", "'a'"),
        ("plan --weights=a", "NAME=NUMBER"),
        ("plan --weights=a=1 --policy=bandit", "loss"),
        ("plan --weights=a=1 --policy=unimax --budget=3", "needs --max_epochs"),
        ("plan --weights=a=1 --policy=cycle --temperature=2", "--policy=weighted"),
        ("inspect jbo.py", "job.py"),
        ("merge job.py", "--output"),
        ("merge job.py --output=o.npz --include=2:w", "source 2"),
    ],
)
def test_a_mistake_gets_one_line(cli, tmp_path, arguments, expected):
    (tmp_path / "job.py").touch()
    done = cli(*arguments.split(), status=2)
    assert expected in done.err and done.err.count("\n") == 1 and not done.out


def test_names_stay_text_in_a_table(cli):
    shown = cli("plan", "--weights=[red]x=3,\x1b[2J=1").out
    assert "[red]x" in shown and "75.00%" in shown and "\x1b" not in shown


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("launch/*.flags")), ids=lambda path: path.name)
def test_the_shipped_flagfiles_run(cli, path):
    assert cli(f"--flagfile={path}", "--steps=1", "--json").json["step"] == 1


@pytest.mark.parametrize(
    "variable, value", [("TF_USE_LEGACY_KERAS", "1"), ("KERAS_BACKEND", "jax")]
)
def test_another_keras_is_explained(cli, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    message = cli("run", status=1).err
    assert variable in message and message.count("\n") == 1
