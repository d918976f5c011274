"""The manual's examples run, and its links lead somewhere."""

import re
import runpy

import pytest

import distdispatch as dd
from tests.processes import ROOT, isolated

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


def run_examples(page, folder):
    script = folder / "example.py"  # AutoGraph reads a function's source from its file.
    script.write_text(code_of(page), "utf-8")
    runpy.run_path(str(script))


@isolated
def run_cluster_examples(page, folder):
    run_examples(page, folder)


def as_case(page):
    is_slow = page.stem in ("clusters", "fine-tuning")
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if code_of(page)])
def test_the_examples_run(page, pytester):
    if page.stem == "testing":
        pytester.makepyfile(test_example=code_of(page))
        assert pytester.runpytest_inprocess("--dd-devices=2").parseoutcomes()["passed"] >= 5
    elif page.stem == "clusters":
        run_cluster_examples(page, pytester.path)
    else:
        run_examples(page, pytester.path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = "".join(page.read_text("utf-8").split("```")[::2])
    for target in re.findall(r"\]\((?!https://)([^)#]+)", prose):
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
