import pytest
from absl import flags

OWN_FLAGS = """
from absl import flags
import numpy as np
import distdispatch as dd

OWN = [flags.DEFINE_string(name, "", "") for name in ("mixture", "data_dir")]

def job():
    print(*(flag.value for flag in OWN))
    return dd.Job({"same": lambda x: x}, [np.ones(2, "f")])
"""


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("supernet --fiar", "Did you mean '--fair'"), ("digits --fair", "no flag --fair")],
)
def test_a_mistake_is_named(cli, arguments, cause):
    assert cause in cli("run", *arguments.split(), status=2).err


def test_help_lists_the_recipes_flags(cli):
    assert "--fair " in cli("run", "--help").out


def test_a_users_recipe_keeps_its_flags_of_the_same_names(cli, tmp_path, request):
    (tmp_path / "own_flags.py").write_text(OWN_FLAGS)
    request.addfinalizer(lambda: flags.FLAGS.remove_flag_values(["mixture", "data_dir"]))
    shown = cli("own_flags.py:job", "--mixture=glue", "--data_dir=d", "--temperature=2").out
    assert shown.startswith("glue d\n")
