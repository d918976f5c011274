"""`show`, on logs whose figures the tests chose."""

import hashlib
import json
import shutil
import sys
from xml.etree import ElementTree

import filelock
import numpy as np
import pytest

from distdispatch.training.reporting import curves, log, plot
from tests.processes import ROOT, python

FIRST = {
    "step": 10,
    "steps_per_second": 0.5,
    "counts": {"a": 12, "b": 8},
    "planned_counts": {"a": 15, "b": 5},
    "metrics": {"a": {"loss": 4.0}, "b": {"loss": 3.0, "f1": [0.5, 0.25]}},
    "evaluation": {"a": {"loss": 2.5, "accuracy": 0.875}},
    "best": {"step": 10, "monitor": "a/accuracy", "value": 0.875},
    "cosines": {"a": {"b": -0.25}, "b": {"a": -0.25}},
    "seconds": {"b": {"step": 1.5, "input": 0.00025}},
}
LATER = [
    {
        "step": step,
        "steps_per_second": speed,
        "counts": {"a": 2 * step - 8, "b": 8},
        "planned_counts": {"a": 1.5 * step, "b": 0.5 * step},
        "metrics": {"a": {"loss": loss}},
        "epochs": {"a": step / 8},
    }
    for step, speed, loss in [(15, 40, None), (20, 50, 1.0)]
]


def write_run(directory, lines=(FIRST, *LATER), names=("a", "b")):
    text = "".join(json.dumps(line) + "\n" for line in lines)
    for old, new in zip("ab", names, strict=True):
        text = text.replace(f'"{old}"', json.dumps(new))
    directory.mkdir(parents=True)
    (directory / "run.json").write_text('{"format": 1}')
    (directory / "metrics.jsonl").write_text(text)
    return directory


def curves_of(directory):
    found = curves.Curves()
    list(found.taking(log.read_lines(directory)))
    return found


def words_in(svg):
    return {element.text for element in ElementTree.parse(svg).iter()}


def test_each_figure_is_the_last_that_was_logged(cli, tmp_path):
    [run] = cli("show", write_run(tmp_path / "run"), "--json").json["runs"]
    assert (run["step"], run["steps_per_second"], run["evaluation_step"]) == (20, 40, 10)
    assert run["best"] == FIRST["best"] and run["cosines"] == FIRST["cosines"]
    a, b = run["entries"].values()
    assert (a["picks"], a["planned_share"], a["actual_share"], a["epochs"]) == (32, 0.75, 0.8, 2.5)
    assert a["metrics"] == {"loss": 1} and a["evaluation"] == FIRST["evaluation"]["a"]
    assert b["metrics"] == FIRST["metrics"]["b"] and b["epochs"] is None
    assert (a["seconds"], b["seconds"]) == ({}, FIRST["seconds"]["b"])
    shown = cli("show", "run/metrics.jsonl").out
    assert "step ms input ms" in " ".join(shown.split())
    assert "20.0% 1,500.00 0.25 loss 3" in " ".join(shown.split())
    assert "best step 10" in shown and "a and b -0.25" in shown
    assert "a 32 75.0% 80.0% 2.5 loss 1 loss 2.5, accuracy 0.875" in " ".join(shown.split())


def test_runs_with_other_entries_stand_side_by_side(cli, tmp_path):
    write_run(tmp_path / "one")
    write_run(tmp_path / "two", [FIRST], names=("a", "\x1b[2J"))
    rows = [line.split() for line in cli("show", "one", "two").out.splitlines()]
    assert ["step", "20", "10"] in rows and ["actual", "share", "80.0%", "60.0%"] in rows
    assert ["\\x1b[2J", "planned", "share", "25.0%"] in rows


def test_a_run_of_the_first_release_is_read_and_left_as_it_was(cli, tmp_path):
    def contents():
        return {p: hashlib.sha256(p.read_bytes()).digest() for p in old.rglob("*") if p.is_file()}

    old = shutil.copytree(ROOT / "tests/samples/run-v1", tmp_path / "old")
    before = contents()
    [run] = cli("show", old, "--json", "--plot=old.png").json["runs"]
    assert contents() == before and (tmp_path / "old.png").read_bytes().startswith(b"\x89PNG")
    shares = [(entry["planned_share"], entry["actual_share"]) for entry in run["entries"].values()]
    assert (run["step"], run["saved_step"], shares) == (10, 10, [(0.5, 0.6), (0.5, 0.4)])
    (old / "metrics.jsonl").unlink()
    assert cli("show", old, "--json").json["runs"][0]["entries"] == run["entries"]


@pytest.mark.slow
def test_a_live_run_is_read_without_its_lock_and_without_tensorflow(tmp_path):
    run = write_run(tmp_path / "run")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 25, "cou')
    code = f"""
import sys
from distdispatch.cli.main import main
assert main(["show", {str(run)!r}, "--json", "--plot", {str(run / "p.pdf")!r}]) == 0
assert not {{"tensorflow", "keras"}} & set(sys.modules)
"""
    with filelock.FileLock(run / ".lock"):
        done = python("-c", code)
    assert json.loads(done.stdout)["runs"][0]["step"] == 20 and "unreadable" not in done.stderr


def test_damage_is_named_and_the_rest_is_read(cli, tmp_path):
    run = write_run(tmp_path / "run", [FIRST, [1], {"step": "x"}, *LATER])
    (run / "checkpoints").mkdir()
    (run / "checkpoints/step-000000000020.zip").write_text("torn")
    done = cli("show", run, "--json")
    assert "2 unreadable" in done.err and "line 2" in done.err
    assert (done.json["runs"][0]["step"], done.json["runs"][0]["saved_step"]) == (20, None)


def test_a_run_that_has_just_started_shows_step_0(cli, tmp_path):
    write_run(tmp_path / "run", [])
    assert cli("show", "run").out == "run: step 0\n"
    assert "no step has been logged" in cli("show", "run", "--plot=p.png", status=1).err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Name a run's directory"),
        ("runs/frist", "Did you mean 'runs/first'"),
        ("runs", "Did you mean 'runs/first'"),
        ("runs/first/run.json", "Did you mean 'runs/first'"),
        ("--plot runs/first", "--plot=run.png"),
        ("runs/first --plot=none/p.png", "no folder 'none'"),
        ("runs/first --plto=p.png", "'--plot'"),
    ],
)
def test_a_mistake_is_named(cli, tmp_path, arguments, cause):
    write_run(tmp_path / "runs/first")
    assert cause in cli("show", *arguments.split(), status=2).err


def test_a_missing_extra_is_named(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    done = cli("show", write_run(tmp_path / "run"), "--plot=p.png", status=1)
    assert "distdispatch[plot]" in done.err


def test_the_plot_holds_the_logged_values(tmp_path):
    figure = plot.draw({"run": curves_of(write_run(tmp_path / "run"))})
    panels = {axes.get_title("left"): axes for axes in figure.axes}
    expected = {
        "Training loss": [[10, 4], [15, np.nan], [20, 1]],
        "Validation accuracy": [[10, 0.875]],
        "Cosines between gradients": [[10, -0.25]],
    }
    for title, points in expected.items():
        np.testing.assert_array_equal(panels[title].lines[0].get_xydata(), points)
    a, _, planned = (patch.get_data() for patch in panels["Mix"].patches)
    assert a.edges.tolist() == [0, 10, 15, 20] and a.values.tolist() == [0.6, 1, 1]
    assert planned.values.tolist() == [0.75] * 3


def test_names_stay_text_in_a_plot(cli, tmp_path):
    names = (r"$\frac{1$ \$", "_低")
    write_run(tmp_path / "$x^$", names=names)
    write_run(tmp_path / "empty", [])
    assert not cli("show", "$x^$", "empty", "--plot=p.SVG").err
    assert {*names, "$x^$"} <= words_in(tmp_path / "p.SVG")


def test_a_crowd_of_entries_is_named_on_the_maps(cli, tmp_path):
    names = [f"${index}$" for index in range(64)]
    line = {
        "step": 64,
        "counts": dict.fromkeys(names, 1),
        "metrics": {name: {"loss": index} for index, name in enumerate(names)},
        "cosines": {"$0$": {"$1$": 0.5}},
    }
    cli("show", write_run(tmp_path / "run", [line]), "--plot=p.svg")
    assert {*names, "60 others"} <= words_in(tmp_path / "p.svg")
