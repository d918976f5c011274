import pytest

import distdispatch as dd
from distdispatch.devices.cluster.config import host_and_port
from distdispatch.devices.cluster.slurm import slurm_config


@pytest.fixture
def task(monkeypatch):
    def configured(nodes="a", tasks="1", **others):
        variables = {"JOB_ID": 100, "STEP_ID": 0, "NODEID": 0, "LOCALID": 0, **others}
        for name, value in dict(variables, STEP_NODELIST=nodes, STEP_TASKS_PER_NODE=tasks).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        return slurm_config()

    return configured


def test_outside_srun_the_error_says_so(monkeypatch):
    monkeypatch.delenv("SLURM_STEP_NODELIST", raising=False)
    with pytest.raises(ValueError, match="srun"):
        dd.cluster_strategy(slurm=True)


@pytest.mark.parametrize(
    "node_of_each_rank",
    [[0, 0, 0, 1, 1, 2], [0, 1, 2, 0, 1, 0], [0, 0, 1, 1, 2, 0], [2, 1, 0, 0, 1, 0]],
    ids=["block", "cyclic", "plane", "arbitrary"],
)
def test_every_task_gets_an_address_of_its_own_on_its_own_node(task, node_of_each_rank):
    hosts, configs = ["node9", "node10", "a"], []
    for rank, node in enumerate(node_of_each_rank):
        local = node_of_each_rank[:rank].count(node)
        configs.append(task("node[9-10],a", "3,2,1", PROCID=rank, NODEID=node, LOCALID=local))
        assert host_and_port(configs[-1].address)[0] == hosts[node]
    assert len({config.address for config in configs}) == 6
    assert all(config.jobs == configs[0].jobs for config in configs)


@pytest.mark.parametrize("first_job", [100, 11_900, 67_043_000])
def test_nearby_jobs_and_the_steps_of_one_job_share_no_port(task, first_job):
    addresses = [
        address
        for job in range(first_job, first_job + 200)
        for step in (0, 1)
        for address in task(tasks="8", JOB_ID=job, STEP_ID=step).jobs["worker"]
    ]
    assert len(set(addresses)) == 200 * 2 * 8
    assert all(20_000 <= host_and_port(address)[1] < 32_768 for address in addresses)
