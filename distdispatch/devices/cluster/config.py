"""Reads and checks TF_CONFIG. TensorFlow would hang or crash on most mistakes in it."""

import dataclasses
import json
import re

_JOBS = ("chief", "worker")
_ADDRESS = re.compile(r"[^\s/]+:(\d{1,5})")
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclasses.dataclass(frozen=True)
class ClusterConfig:
    """A cluster, and this worker's place in it.

    Attributes:
        jobs: The HOST:PORT addresses of each job, the chief's first.
        job: This worker's job, "chief" or "worker".
        index: Its place in that job.
    """

    jobs: dict[str, list[str]]
    job: str
    index: int

    @property
    def address(self) -> str:
        return self.jobs[self.job][self.index]

    @property
    def others(self) -> list[str]:
        return [a for addresses in self.jobs.values() for a in addresses if a != self.address]

    @property
    def hosts(self) -> list[str]:
        addresses = [self.address, *self.others]
        return list(dict.fromkeys(host_and_port(address)[0] for address in addresses))


def host_and_port(address: str) -> tuple[str, int]:
    """Splits HOST:PORT, where an IPv6 host stands in brackets."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def parse_tf_config(text: str) -> ClusterConfig:
    """Returns the cluster that a value of TF_CONFIG describes.

    Args:
        text: The variable's JSON.

    Raises:
        ValueError: It is malformed. The message says how.
    """

    def refuse(problem: str) -> ValueError:
        return ValueError(f"TF_CONFIG {problem}. It should look like {_EXAMPLE}.")

    if not text.strip():
        raise refuse("is not set")
    try:
        config = json.loads(text.lstrip("\ufeff"))
    except json.JSONDecodeError as error:
        raise refuse(f"is not JSON ({error})") from None
    for key in ("cluster", "task"):
        if not isinstance(config, dict) or not isinstance(config.get(key), dict):
            raise refuse(f'has no "{key}" object')
    jobs, task = config["cluster"], config["task"]
    for job, addresses in jobs.items():
        if job not in _JOBS:
            raise refuse(f'has the job {job!r}, and only "chief" and "worker" can take part')
        if not isinstance(addresses, list) or (job == "chief" and len(addresses) > 1):
            raise refuse(f"must list the addresses of {job!r}, with one chief at most")
        for address in addresses:
            match = _ADDRESS.fullmatch(str(address))
            if not match or not 0 < int(match[1]) < 2**16:
                raise refuse(f"has the address {address!r}, which is not HOST:PORT")
    everyone = [address for addresses in jobs.values() for address in addresses]
    if len(set(everyone)) < len(everyone):
        raise refuse("lists an address twice")
    job, index = str(task.get("type")), str(task.get("index"))
    if not index.isdecimal() or int(index) >= len(jobs.get(job, ())):
        raise refuse(f"has the task {task}, which is not in its cluster")
    return ClusterConfig({job: jobs[job] for job in _JOBS if jobs.get(job)}, job, int(index))
