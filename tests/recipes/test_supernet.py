import json

import numpy as np
import pytest

import distdispatch as dd
from distdispatch.cli.main import main
from distdispatch.recipes import supernet


def test_each_fair_update_uses_every_layer_once():
    job = supernet.job(fair=True)
    picks = dd.plan(job.registry, job.steps, policy=job.policy, picks_per_step=job.picks_per_step)
    assert {picks.count(name) for name in job.registry} == {50} and len(job.registry) == 64
    for step in np.reshape(picks, (job.steps, -1)):
        used = [layer.name for name in step for layer in job.registry[name].layers[:-1]]
        assert len(used) == len(set(used)) == 12


@pytest.mark.slow
def test_the_fair_supernet_learns_and_records_its_flag(tmp_path, capfd):
    assert main(["supernet", "--fair", "--json", f"--run_dir={tmp_path}"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert report["step"] == 800 and set(report["counts"].values()) == {50}
    assert max(path["accuracy"] for path in report["eval"].values()) > 0.9
    assert "--fair\n" in (tmp_path / "run.flags").read_text()
