import pytest
from absl import flags

from distdispatch.cli import flagfiles

OWN_FLAGS = """
from absl import flags
import numpy as np
import distdispatch as dd

OWN = flags.DEFINE_string("NAME", "", "")

def job():
    print(OWN.value)
    return dd.Job({"same": lambda x: x}, [np.ones(2, "f")])
"""


@pytest.fixture
def own_flag(tmp_path, request):
    """Returns a function that writes a recipe with a flag of the given name."""

    def write(name):
        (tmp_path / "own_flag.py").write_text(OWN_FLAGS.replace("NAME", name))
        request.addfinalizer(lambda: delattr(flags.FLAGS, name))
        return "own_flag.py:job"

    return write


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("supernet --fiar", "Did you mean '--fair'"), ("digits --fair", "no flag --fair")],
)
def test_a_mistake_is_named(cli, arguments, cause):
    assert cause in cli("run", *arguments.split(), status=2).err


def test_help_lists_the_recipes_flags(cli):
    assert "--fair " in cli("run", "--help").out


def test_a_users_flag_may_have_the_name_of_another_recipes(cli, own_flag):
    shown = cli(own_flag("data_dir"), "--data_dir=a #1", "--run_dir=run").out
    assert shown.startswith("a #1\n")
    assert "--data_dir=a #1" in flagfiles.expand(["--flagfile=run/run.flags"])


@pytest.mark.parametrize("name", ["epochs", "mixture", "combine", "seed"])
def test_a_users_flag_with_the_name_of_the_launchers_is_refused(cli, own_flag, name):
    assert f"defines --{name}, which is one of the launcher's" in cli(own_flag(name), status=2).err
