import itertools
import json
import signal

import pytest

from tests.processes import python


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine, kills",
    [
        ("py_function", 3),
        pytest.param("py_function", 20, marks=pytest.mark.slow),
        pytest.param("graph", 20, marks=pytest.mark.slow),
    ],
)
def test_kills_ctrl_c_and_sigterm_lose_nothing(tmp_path, engine, kills):
    *stopped, finished, unbroken = json.loads(
        python("-m", "tests.training.stopping", tmp_path, engine, kills).stdout
    )
    assert [attempt["status"] for attempt in stopped] == [-signal.SIGKILL] * kills + [130, 143]
    for attempt, following in itertools.pairwise([*stopped, finished]):
        last, resumed_at = attempt["sent"][-1], following["sent"][0]
        if attempt["signal"] == signal.SIGKILL:
            assert resumed_at in (last - 1, last)
        else:
            assert resumed_at == last[0]
    assert finished["sent"][-1] == unbroken["sent"][-1]
    lines = (tmp_path / "broken/metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line)["step"] for line in lines]
    assert steps == sorted(set(steps))
