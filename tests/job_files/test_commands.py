"""run, predict, evaluate and export, as typed. The sample run has none of its files."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from seqeval import metrics as seqeval

import distdispatch as dd
from distdispatch import run_format
from distdispatch.job_files import answering
from tests.gpu.cases import command_on_null_gpus
from tests.processes import ROOT, environment, loopback_only, python
from tests.tiny_job import INTENTS, TASKS, read_rows, tags_of, write_files, write_job, write_rows

SAMPLE = ROOT / "tests/samples/job-v1"


@pytest.fixture
def run(cli, monkeypatch):
    """A run that has been moved, on a machine without the Hub."""
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    write_files(Path())
    return shutil.copytree(SAMPLE, "moved")


def test_a_stored_run_predicts_as_it_did_and_keeps_every_row(cli, run, monkeypatch):
    monkeypatch.setattr(answering, "_ROWS_AT_ONCE", 50)
    expected = read_rows(SAMPLE / "answers.csv")
    rows = [[row["id"], row["text"]] for row in expected]
    write_rows("new.csv", [["Intent", " TEXT"], *rows[:3], ["blank", ""], *rows[3:]], delimiter=";")
    done = cli("predict", run, "new.csv", "--output=out/a.csv", "--top=2", "--devices=3")
    found = read_rows("out/a.csv")
    assert set(found.pop(3).values()) == {"blank", ""} and "Left out 'animals'" in done.err
    for row, old in zip(found, expected, strict=True):
        assert (row["Intent"], row["topics"]) == (old["id"], old["topics_predicted"])
        assert row["intent_predicted"] == old["category"] != row["intent_predicted_2"]
        assert float(row["intent_predicted_score"]) == pytest.approx(
            float(old["intent_score"]), 1e-4
        )


def test_each_word_is_tagged_and_evaluate_scores_the_same_tags(cli, run):
    cli("predict", run, "animals.conll", "--output=a.jsonl")
    rows = list(map(json.loads, Path("a.jsonl").read_text().splitlines()))
    actual, predicted = ([row[key] for row in rows] for key in ("2", "animals"))
    assert actual == [tags_of(row["1"]) for row in rows] and len(rows) == 80
    found = cli("evaluate", run, "animals.conll", "--json").json["eval"]
    assert list(found) == ["animals"] and found["animals"]["accuracy"] > 0.8
    assert found["animals"]["span_f1"] == pytest.approx(seqeval.f1_score(actual, predicted))


@pytest.mark.slow
def test_pairs_without_their_labels_and_lines_of_text_are_predicted(cli, run):
    Path("new.tsv").write_text("the\tcat cat\nthe\trun fast\n")
    cli("predict", run, "new.tsv", "--output=a.json")
    high, low = (row["likeness"] for row in json.loads(Path("a.json").read_text()))
    assert 1060 > high > low > 990
    Path("new.txt").write_text("fly, fly\n")
    cli("predict", run, "new.txt", "--output=a.json")
    [row] = json.loads(Path("a.json").read_text())
    assert (row["1"], row["intent"], len(row["animals"])) == ("fly, fly", "1.0", 2)
    assert np.linalg.norm(row["search"]) == pytest.approx(1, 1e-5)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("predict moved tickets.csv", 2, "the one to write"),
        ("predict moved ticket.csv --output=a.csv", 2, "Did you mean 'tickets.csv'"),
        ("predict moved tickets.csv --output=a.doc", 1, "names no format"),
        ("predict moved tickets.csv --output=a.csv --task=intnet", 2, "Did you mean 'intent'"),
        ("predict moved tickets.csv --output=a.csv --task=search", 1, "no column 'query'"),
        ("predict moved tickets.csv --output=a.csv --task=animals", 1, "--text names other"),
        ("predict moved tickets.csv --output=a.csv --text=txet", 1, "Did you mean 'text'"),
        ("predict moved tickets.csv --output=a.csv --encoding=x", 2, "--encoding cannot be"),
        ("predict moved other.csv --output=a.csv", 1, "no column 'text'"),
        ("evaluate moved", 2, "/project/tickets.csv' is not here"),
        ("evaluate moved tickets.csv --label=id", 1, "Line 2 of tickets.csv has the label '0000'"),
        ("run jobs.toml", 2, "no job file"),
    ],
)
def test_a_wrong_command_is_explained(cli, run, arguments, status, cause):
    Path("other.csv").write_text("id,message\n1,the cat\n")
    assert cause in cli(*arguments.split(), status=status).err


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("job.json", '"format": 1', '"format": 2', "Upgrade distdispatch"),
        ("job.json", '"labels"', "labels", "damaged"),
        ("job.json", '"NA"', '"ZZ"', "does not fit"),
        ("tokenizer.json", "{", "[", "damaged"),
    ],
)
def test_a_record_that_is_not_the_runs_is_refused(cli, run, file, old, new, cause):
    path = Path(run, "job", file)
    path.write_text(path.read_text().replace(old, new, 1))
    assert cause in cli("predict", run, "tickets.csv", "--output=a.csv", status=1).err


def test_a_resume_with_other_labels_is_refused_and_names_them(cli, run):
    job, before = write_job(Path()), Path(run, "job/job.json").read_bytes()
    Path("tickets.csv").write_text(Path("tickets.csv").read_text().replace(",NA,", ",refund,"))
    said = cli(job, f"--run_dir={run}", status=1).err
    assert "'intent' has other labels. It now has 'refund', and no longer has 'NA'" in said
    assert Path(run, "job/job.json").read_bytes() == before
    other = dd.job_from_file(job)
    with pytest.raises(ValueError, match="task_intent_x"):  # A Trainer of one's own refuses too.
        dd.Trainer(other.registry, other.data, directory=run)


def test_what_was_read_is_said_before_the_encoder_is_looked_for(cli):
    job = write_job(Path(), ["intent"])
    Path("bert/config.json").unlink()
    said = cli("run", job, status=1).err
    assert said.index("train      72 rows, from tickets.csv") < said.index("config.json")


@pytest.mark.slow
def test_the_exported_example_runs_without_this_package(cli, run):
    cli("export", run, "--output=serving", "--task=intent")
    example = Path("serving/example.py").read_text()
    assert len(example.splitlines()) <= 10
    Path("serving/example.py").write_text(example.replace("Thank you!", "the save save"))
    code = "import sys; sys.modules['distdispatch'] = None; import serving.example"
    assert python("-c", code, cwd=Path.cwd()).stdout.splitlines()[1] == INTENTS["save"]


@pytest.mark.slow
@pytest.mark.parametrize("task", list(TASKS)[1:])
def test_each_kinds_example_runs(cli, run, task):
    for _ in range(2):
        cli("export", run, "--output=serving", f"--task={task}", "--overwrite")
    printed = python("serving/example.py", cwd=Path.cwd()).stdout
    assert len(printed.splitlines()) == (1 if task == "likeness" else 2)


def test_a_run_ends_on_a_validation_and_evaluate_repeats_its_figures(cli):
    job = write_job(Path(), ["intent"], "epochs = 1", 'test = "tickets.csv"')
    ended = cli("run", job, "--run_dir=a", "--steps=70", "--json").json
    assert ended["best"]["step"] in (50, 70) and ended["eval"]["intent"]["accuracy"] > 0.9
    lines = map(json.loads, Path("a/metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if "evaluation" in line] == [50, 70]
    shutil.rmtree("bert")
    assert cli("evaluate", "a", "--json").json["eval"] == ended["eval"]


@pytest.mark.slow
def test_the_stored_run_goes_on(cli, run):
    job = write_job(Path(), settings="steps = 400")
    done = cli("run", job, f"--run_dir={run}", "--steps=403", "--json")
    assert done.json["step"] == 403 and done.json["eval"]["intent"]["accuracy"] == 1
    assert "Resuming from step 400" in done.err and "has changed" not in done.err


@pytest.mark.slow
def test_all_kinds_stay_cut_and_train_as_on_one_device(cli):
    found = cli("check", write_job(Path()), "--devices=3", "--micro_batch=2", "--json").json
    assert found["same"] and not any(entry["warnings"] for entry in found["entries"].values())


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--local_workers=2", "--engine=graph --jit_compile"])
def test_a_cluster_and_xla_run_a_job_with_lora(cli, flags):
    job = write_job(Path(), ["intent", "animals", "search"], "steps = 12\nlora_rank = 2")
    config = Path("bert/config.json")  # XLA draws other masks.
    config.write_text(
        config.read_text().replace(
            "{", '{"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, '
        )
    )
    expected = cli("run", job, "--devices=1", "--json").json["eval"]
    arguments = ["-m", "distdispatch", "run", job, "--run_dir=a", "--json", *flags.split()]
    found = json.loads(python(*arguments, cwd=Path.cwd(), prefix=loopback_only()).stdout)["eval"]
    again = cli("evaluate", "a", "--json").json["eval"]
    for name, metrics in expected.items():
        assert found[name] == pytest.approx(metrics, rel=1e-3) == again[name]


@pytest.mark.slow
def test_all_kinds_train_and_predict_on_eight_gpus(tmp_path):
    job, directory = write_job(tmp_path, settings="steps = 5"), tmp_path / "run"
    flags = [f"--run_dir={directory}", "--policy=even"]
    report, counts = command_on_null_gpus(8, "run", job, *flags, seconds=400)
    assert len(report["devices"]) == 8 and all(report["counts"].values())
    assert counts.sums.min() >= 5 and list(report["eval"]) == list(TASKS)
    arguments = [directory, tmp_path / "tickets.csv", f"--output={tmp_path / 'a.csv'}"]
    assert command_on_null_gpus(8, "predict", *arguments, seconds=200)[0]["rows"] == 80


@pytest.mark.slow
def test_the_commands_work_while_the_run_trains(cli):
    job = write_job(Path(), ["intent"], "steps = 1000000")
    command = [sys.executable, "-m", "distdispatch", "run", job, "--run_dir=a", "--keep=1"]
    with subprocess.Popen([*command, "--checkpoint_every=5"], env=environment()) as training:
        try:
            while not run_format.list_checkpoints(Path("a/best")):
                assert training.poll() is None
                time.sleep(0.2)
            for _ in range(3):
                assert cli("evaluate", "a", "--json").json["weights"] == "best"
            cli("predict", "a", "tickets.csv", "--output=a.csv")
            cli("export", "a", "--output=serving")
            assert training.poll() is None and len(read_rows("a.csv")) == 80
        finally:
            training.kill()


@pytest.mark.slow
def test_init_from_gives_a_task_with_other_labels_the_encoder_and_a_new_head(run):
    path = write_job(Path(), ["intent"])
    Path("tickets.csv").write_text(Path("tickets.csv").read_text().replace(",NA,", ",-,"))
    job = dd.job_from_file(path)
    dd.Trainer(job.registry, job.data, init_from=f"{run}/best")
    model = job.kinds["intent"].model
    with dd.open_weights(f"{run}/best") as stored:
        [name] = (name for name in stored if name.endswith("block0_expand/kernel"))
        kernel = model.get_layer("encoder").get_layer("block0_expand").kernel
        np.testing.assert_array_equal(kernel, stored[name])
    assert not np.any(model.layers[-1].kernel)
