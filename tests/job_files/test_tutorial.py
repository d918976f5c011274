"""The tutorial and the README work as typed, on a tiny encoder."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import huggingface_hub
import pytest

from distdispatch.job_files import spec
from tests.processes import ROOT
from tests.tiny_job import read_rows, write_files
from tests.tiny_text import write_encoder


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    def follow(page):
        Path("job.toml").write_text(blocks(page, "toml")[0])
        for line in "".join(blocks(page, "sh")).splitlines():
            program, *arguments = shlex.split(line)
            if program == "distdispatch":
                cli(*arguments)
            elif program == "python":
                runpy.run_path(arguments[0])

    encoder = write_encoder(tmp_path / "bert")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: encoder)
    return follow


@pytest.mark.slow
def test_the_tutorial_runs(follow):
    write_files(Path())
    Path("animals.conll").rename("products.conll")
    shutil.copy("tickets.csv", "more_tickets.csv")
    Path("new.csv").write_text("text\nthe save save\nfast fly fly\n")
    follow("docs/tutorial.md")
    assert [row["intent"] for row in read_rows("answers.csv")] == ["007", "1.0"]


@pytest.mark.slow
def test_the_readme_runs_on_the_example_files(follow):
    for name in ("tickets.csv", "new.csv"):
        shutil.copy(ROOT / "launch" / name, name)
    follow("README.md")
    rows = read_rows("answers.csv")
    assert [row["id"] for row in rows] == ["001", "002", "003"] and rows[0]["urgent"] in (
        "yes",
        "no",
    )
    assert Path("serving/saved_model.pb").is_file()


def test_the_example_job_is_sound():
    assert list(spec.read(ROOT / "launch/job.toml").tasks) == ["team", "urgent"]
