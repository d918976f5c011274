"""What a task takes from its files, and what it holds out."""

import collections
import json
import random

import pytest

from benchmarks import public_tasks
from distdispatch.job_files import labels, reading, spec, splits
from distdispatch.job_files.spec import Task
from tests.processes import ROOT
from tests.tiny_job import write_rows

PUBLIC = ROOT.parent / "shared/data/tables"
ROWS = [[f"text {n}", label] for n, label in enumerate(["NA", "007", "1.0", "1"] * 5)]


@pytest.fixture
def read(tmp_path):
    def read(rows, kind="classification", header=("text", "label"), test=None, **keys):
        for split, some in {"train": rows, "test": test}.items():
            if some is not None:
                keys[split] = str(write_rows(tmp_path / f"{split}.csv", [header, *some]))
        task = Task(kind=kind, **{"text": "text", "label": "label", **keys})
        return task, splits.read_task(task)

    return read


def test_labels_stay_as_typed_and_rows_left_out_are_counted(read):
    task, data = read([*ROWS, ["a", " "], ["b", ""], ["", "NA"], ["Text", "Label"], ["c", " NA "]])
    assert data.labels == ["007", "1", "1.0", "NA"]
    said = splits.account("intent", task, data)
    assert said[0] == "intent: classification, 4 labels: '007', '1', '1.0', 'NA'"
    assert (
        "19 rows (left out 2 without a label; left out 1 without a text; left out 1 rep" in said[1]
    )


def test_in_a_list_of_labels_none_is_an_answer(tmp_path):
    records = [{"text": "a", "tags": ["x", "y"]}, {"text": "b"}, {"text": "c", "tags": []}]
    (path := tmp_path / "a.json").write_text(json.dumps(records))
    task = Task(kind="multilabel", train=str(path), validation=str(path), text="text", label="tags")
    assert splits.read_task(task).splits["train"].targets == [[0, 1], [], []]


def test_labels_that_differ_in_case_or_spaces_are_settled_by_the_user(read):
    rows = [*ROWS, ["a", "n a"]]
    with pytest.raises(ValueError, match=r"Line 22 .* 'n a', and Line 2 .* 'NA'.*similar_labels"):
        read(rows)
    assert len(read(rows, similar_labels="keep")[1].labels) == 5
    _, data = read(rows, test=[["b", "Na"]], similar_labels="merge")
    assert data.labels[3:] == ["NA"] and data.splits["test"].targets == [3]


@pytest.mark.parametrize(
    ("rows", "keys", "cause"),
    [
        (ROWS, {"test": [["a", "1"], ["b", "07"]]}, "Line 3 of .*test.csv .* '07'.* mean '007'"),
        (ROWS, {"text": 1, "label": 2}, "Line 1 .* may be a header. Set header = true"),
        (ROWS, {"text": "label", "label": "text"}, "another label in each row"),
        (ROWS, {"kind": "regression"}, "Line 2 of .*train.csv has 'NA', which is not a number"),
        (ROWS[1:2] * 20, {"kind": "regression", "text": 1, "label": 2}, "header = true"),
        (ROWS[:1] * 20, {}, "only the label 'NA'"),
        (ROWS[:3], {}, "too few different rows"),
        ([["a", ""]], {}, "no rows to use, only 1 without a label"),
        (ROWS, {"kind": "tagging"}, r"Line 2 .* 2 word\(s\) and 1 tag"),
        ([["a", "O"], ["b", "B"]], {"kind": "tagging"}, "Each sentence .* has one word"),
    ],
)
def test_what_would_train_wrongly_is_refused(read, rows, keys, cause):
    with pytest.raises(ValueError, match=cause):
        read(rows, **keys)


def test_an_unknown_tag_is_named_with_its_own_line(tmp_path):
    (tmp_path / "a.txt").write_text("a O\nb B-X\n\na O\n")
    (tmp_path / "b.txt").write_text("a O\n\n# one more\na O\nb B-Y\n")
    paths = {"train": str(tmp_path / "a.txt"), "validation": str(tmp_path / "b.txt")}
    with pytest.raises(ValueError, match=r"Line 5 of .*b.txt has the label 'B-Y'"):
        splits.read_task(Task(kind="tagging", text=1, label=2, **paths))


def test_limits_end_the_reading(read, monkeypatch):
    broken = [*ROWS, ["a", "b", "a cell too many"]]
    monkeypatch.setattr(labels, "MOST_LABELS", 3)
    with pytest.raises(ValueError, match=r"Line 5 .* over 3, which is the limit"):
        read(broken)
    monkeypatch.setattr(reading, "MOST_ROWS", 2)
    with pytest.raises(ValueError, match="over 2 rows"):
        read(broken)


@pytest.mark.parametrize("seed", range(5))
def test_a_tenth_of_each_label_is_held_out_whatever_the_order(read, seed):
    rng = random.Random(seed)
    sizes = {f"label{n}": rng.choice([1, 2, 5, 37, 200]) for n in range(12)}
    rows = [[f"{label} {n}", label] for label, size in sizes.items() for n in range(size)]
    _, data = read(rows)
    held = data.splits["validation"]
    counts = collections.Counter(data.labels[number] for number in held.targets)
    assert all(
        abs(counts[label] - size / 10) <= 1.5 and counts[label] < size
        for label, size in sizes.items()
    )
    assert abs(len(held.inputs) - len(rows) / 10) <= 2
    rng.shuffle(rows)
    assert set(read(rows)[1].splits["validation"].inputs) == set(held.inputs)


def test_a_repeated_text_is_not_on_both_sides(read):
    found = read(ROWS * 3 + [[f"more {n}", "NA"] for n in range(50)])[1].splits
    assert found["validation"].inputs and not {*found["train"].inputs} & {
        *found["validation"].inputs
    }


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="The public files are not here.")
def test_the_public_files_have_their_published_sizes(tmp_path):
    tasks = spec.read(public_tasks.write_job(tmp_path, PUBLIC, public_tasks.TASKS)).tasks
    data = {name: splits.read_task(task) for name, task in tasks.items()}
    sizes = {
        name: sum(len(rows.inputs) for rows in own.splits.values()) for name, own in data.items()
    }
    expected = [10003 + 3080, 4000 + 923 + 940, 750 + 750, 1862 + 209, 192 + 210]
    assert list(sizes.values()) == expected
    assert [len(own.labels) for own in data.values()] == [77, 3, 0, 48, 0]
