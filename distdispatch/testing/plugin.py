"""A pytest plugin that runs tests on several device counts and on both engines.

It does nothing, and imports nothing heavy, until a suite opts in with the ini key
`distdispatch_devices` or with `--dd-devices`.
"""

from typing import Any

import pytest

from distdispatch.options import ENGINES

_OPT_IN = "Set distdispatch_devices = 2 in the pytest configuration, or pass --dd-devices=2."


def pytest_addoption(parser: pytest.Parser) -> None:
    meaning = "The largest device count that the dd_strategy fixture runs on."
    parser.addini("distdispatch_devices", meaning)
    parser.addoption("--dd-devices", metavar="N", help=meaning)


def pytest_configure(config: pytest.Config) -> None:
    setting = config.getoption("--dd-devices") or config.getini("distdispatch_devices")
    if not setting:
        return
    if not str(setting).isdecimal() or int(setting) < 1:
        raise pytest.UsageError(f"The device count must be 1 or more, not {setting!r}. {_OPT_IN}")
    config.addinivalue_line("markers", "gpu(count=1): skip unless this many GPUs are present")
    config.pluginmanager.register(_Harness(int(setting)), "distdispatch-harness")


class _Harness:
    """The fixtures and hooks of a suite that has opted in."""

    def __init__(self, count: int) -> None:
        # Virtual devices must exist before collection, which may run TensorFlow's first op.
        from distdispatch.devices import local

        self._gpus = local.gpu_count()
        kind = "GPU" if self._gpus >= count else "CPU"
        self._devices = local.set_up_devices([f"{kind}:{i}" for i in range(count)])
        self._strategies: dict[int, Any] = {}

    def pytest_report_header(self) -> str:
        return f"distdispatch devices: {', '.join(self._devices)}"

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        most = len(self._devices)
        counts = sorted({2**i for i in range(most.bit_length())} | {most})
        chosen = {
            name.strip()
            for mark in metafunc.definition.iter_markers("parametrize")
            for names in mark.args[:1]
            for name in (names.split(",") if isinstance(names, str) else names)
        }
        wanted = set(metafunc.fixturenames) - chosen
        if "dd_strategy" in wanted:
            metafunc.parametrize("dd_strategy", counts, indirect=True, ids="{}dev".format)
        if "dd_engine" in wanted:
            metafunc.parametrize("dd_engine", ENGINES, indirect=True)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        for mark in item.iter_markers("gpu"):
            needed = mark.args[0] if mark.args else mark.kwargs.get("count", 1)
            if self._gpus < needed:
                pytest.skip(f"needs {needed} GPU(s), and this machine has {self._gpus}")

    @pytest.fixture
    def dd_strategy(self, request: pytest.FixtureRequest) -> Any:
        """A MirroredStrategy over 1, 2, 4, ... devices, up to the suite's count."""
        from distdispatch.devices import local

        count = request.param
        if count > len(self._devices):
            pytest.skip(f"needs {count} devices, and the suite has {len(self._devices)}")
        if count not in self._strategies:
            self._strategies[count] = local.mirrored_strategy(self._devices[:count])
        return self._strategies[count]

    @pytest.fixture
    def dd_engine(self, request: pytest.FixtureRequest) -> str:
        """Each engine's name."""
        return str(request.param)
