"""A wrong key in a job file is named with its line."""

import pytest

from distdispatch.job_files import spec

JOB = """\
encoder = "someone/bert"
epochs = 3

[tasks.first]
kind = "embedding"
train = "a.csv"
text = ["a", "b"]

[tasks.intent]  # text = a comment
kind = "classification"
train = "a.csv"
text = "text"
label = "category"
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "a.csv").touch()
        (tmp_path / "job.toml").write_bytes(content.encode())
        return spec.read(tmp_path / "job.toml")

    return read


def test_paths_are_relative_to_the_file_however_it_was_saved(read, tmp_path):
    found = read("\ufeff" + JOB.replace("epochs = 3", "steps = 1e4").replace("\n", "\r\n"))
    assert found.tasks["intent"].train == str(tmp_path / "a.csv")
    assert (found.encoder, found.steps) == ("someone/bert", 10_000)
    (tmp_path / "someone/bert").mkdir(parents=True)
    assert read(JOB).encoder == str(tmp_path / "someone/bert")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("epochs", "epoch", "Line 2 of .*job.toml: There is no key 'epoch'. Did you mean 'epochs'"),
        ("= 3", "= -3", "Line 2 .* epochs cannot be -3. It takes a number above 0"),
        ("= 3", "= nan", "Line 2 .* epochs cannot be nan"),
        ("= 3", '= "3"', "Line 2 .* epochs cannot be '3'"),
        ("= 3", "= 3,5", "not TOML.*line 2.*decimal point"),
        ("= 3", "= 3\nsteps = 5", "Line 3 .* either epochs or steps"),
        ("= 3", "= 3\nbatch_size = 2.5", "Line 3 .* a whole number"),
        ("= 3", "= 3\nlearning_rate = 5", "Line 3 .* between 0 and 1"),
        ("someone/", "./", "Line 1 .* no folder"),
        ('encoder = "someone/bert"', "", "needs the key 'encoder'"),
        ("[tasks.first]", "[task.first]", "Line 4 .* Did you mean 'tasks'"),
        ("[tasks.first]", "[tasks]", "Line 5 .* Each task is a table"),
        (
            '"classification"',
            '"clasification"',
            "Line 10 .*'intent'.* Did you mean 'classification'",
        ),
        ('"a.csv"\ntext = "', '"aa.csv"\ntext = "', "Line 11 .* Did you mean .*/a.csv"),
        ('"a.csv"', '"C:\\Users\\a.csv"', "not TOML.*line 6.*with / in place"),
        ('"text"', "0", "Line 12 .* its number from 1"),
        ('"text"', '"category"', "Line 12 .* different columns"),
        ('["a", "b"]', '"a"', "Line 7 .* text must be 2 column"),
        ('label = "category"', "", "Line 9 .* needs the key 'label'"),
        ('"category"', '"c"\nepochs = 1', "Line 14 .* above the first"),
        ('"category"', '"c"\ndecimal = ","', "Line 14 .* does not apply to classification"),
        ('"category"', '"c"\nencoding = "ansi1"', "Line 14 .* encoding cannot be 'ansi1'"),
        ('"category"', '"c"\nencoding = "zip"', "Line 14 .* encoding cannot be 'zip'"),
    ],
)
def test_a_wrong_key_is_named_with_its_line(read, old, new, cause):
    assert old in JOB
    with pytest.raises(ValueError, match=cause):
        read(JOB.replace(old, new, 1))
