"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import sys
import types

import pytest

import distdispatch as dd
from distdispatch.cli.main import main
from tests.processes import ROOT, isolated

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


def run_examples(page):
    module = sys.modules["example"] = types.ModuleType("example")
    exec(compile(code_of(page), str(page), "exec"), vars(module))


@isolated
def run_cluster_examples(page):
    run_examples(page)


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, pytester, monkeypatch):
    monkeypatch.syspath_prepend(pytester.path)
    if page.stem == "testing":
        pytester.makepyfile(test_example=code_of(page))
        assert pytester.runpytest_inprocess("--dd-devices=2").parseoutcomes()["passed"] >= 5
    elif page.stem == "clusters":
        run_cluster_examples(page)
    else:
        run_examples(page)
    if page.stem == "training":
        assert main(["run", "example:job", "--steps=2"]) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists()


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    names = {*dd.__all__, *dd.policies.__all__, *dd.testing.__all__} - {"layers"}
    assert [name for name in names if name not in reference] == []


@pytest.mark.slow
def test_the_serving_example_learns(capsys):
    runpy.run_path(str(ROOT / "launch/learn_while_serving.py"), run_name="__main__")
    accuracies = re.findall(r"generation 4, .*accuracy (\S+)", capsys.readouterr().out)
    assert len(accuracies) == 2 and min(map(float, accuracies)) > 0.9
