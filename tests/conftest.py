import gc
import itertools

import pytest

import distdispatch as dd

pytest_plugins = ["pytester"]

# Devices, engine and XLA. Cases take these in turn; --exhaustive runs every combination.
MODES = [(2, "py_function", False), (4, "graph", False), (2, "graph", True)]
ALL_MODES = list(itertools.product([1, 2, 4], ["py_function", "graph"], [False, True]))


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="Every mode, and the slow tests.")
    parser.addoption("--real-gpus", action="store_true", help="The numerical tests, on GPUs.")


@pytest.hookimpl(tryfirst=True)  # Before the package's plugin sets up its devices.
def pytest_configure(config):
    if config.getoption("--real-gpus"):
        from tests.gpu import real_gpus

        config.pluginmanager.register(real_gpus)
        real_gpus.set_up(config)


def pytest_sessionstart():
    # pytester forgets the modules that a test imports, whose classes would then exist twice.
    for name in dd.__all__:
        getattr(dd, name)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        skipped = {*(i for i in items if i.get_closest_marker("slow")), *other_modes(items)}
        config.hook.pytest_deselected(items=list(skipped))
        items[:] = [item for item in items if item not in skipped]


def other_modes(items):
    """Leaves each case one mode, in turn, so that the suite stays short."""
    turns = {}
    for item in items:
        if "mode" in item.fixturenames:
            others = {k: v for k, v in item.callspec.params.items() if k != "mode"}
            turn = turns.setdefault((item.function, repr(others)), len(turns))
            if item.callspec.params["mode"] != MODES[turn % len(MODES)]:
                yield item


def pytest_generate_tests(metafunc):
    if "mode" in metafunc.fixturenames:
        modes = ALL_MODES if metafunc.config.getoption("--exhaustive") else MODES
        ids = [f"{count}dev-{engine}{'-xla' * jit}" for count, engine, jit in modes]
        metafunc.parametrize("mode", modes, indirect=True, ids=ids)


@pytest.fixture
def mode(request):
    """Keyword arguments for a Trainer."""
    from tests.toys import strategy_of

    count, engine, jit_compile = request.param
    return {"strategy": strategy_of(count), "engine": engine, "jit_compile": jit_compile}


@pytest.fixture
def with_collectives(monkeypatch):
    """Makes virtual CPUs sum with collective ops, as GPUs do."""
    from distdispatch.devices.replicas import Replicas

    monkeypatch.setattr(Replicas, "share_memory", False)


@pytest.fixture(autouse=True)
def _keep_old_graphs():
    yield
    gc.freeze()  # TensorFlow takes longer to free a test's graphs than to run the test.
