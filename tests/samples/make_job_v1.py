"""Wrote job-v1: a run of tests/tiny_job.py's job, and what it predicted. Run it from the root."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from distdispatch.cli.main import main
from tests.tiny_job import write_job

SAMPLE = Path(__file__).with_name("job-v1").absolute()

with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    write_job(Path(), settings="steps = 400")
    assert main(["run", "job.toml", "--run_dir=run", "--keep=1", "--steps_per_loop=400"]) == 0
    assert main(["predict", "run", "tickets.csv", "--output=run/answers.csv"]) == 0
    record = Path("run/job/job.json")
    record.write_text(record.read_text().replace(str(Path.cwd()), "/project"))
    shutil.copytree("run", SAMPLE, ignore=shutil.ignore_patterns("tensorboard", ".*"))
