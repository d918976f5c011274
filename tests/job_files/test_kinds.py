"""Each kind's loss and metrics on several devices, against NumPy and the peers' metrics."""

import logging

import numpy as np
import pytest
from scipy import special, stats
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn
from sklearn.utils.class_weight import compute_sample_weight

import distdispatch as dd
from distdispatch.encoders.config import Config
from distdispatch.job_files import building, spans, splits
from tests.tiny_job import write_job
from tests.tiny_text import CONFIG
from tests.toys import strategy_of


def job_of(tmp_path, task, settings="steps = 10", each="", devices=2):
    """Returns a job of one task, without dropout and with a head that is not zero."""
    path = write_job(tmp_path, [task], settings, each)
    dropout = '{"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, '
    config = tmp_path / "bert/config.json"
    config.write_text(config.read_text().replace("{", dropout))
    with strategy_of(devices).scope():
        job = dd.job_from_file(path)
    for weight in job.kinds[task].model.trainable_weights:
        if weight.path.endswith("_head/kernel"):
            weight.assign(np.random.default_rng(0).normal(0, 0.3, weight.shape))
    return job, job.kinds[task], splits.read_task(job.record.spec.tasks[task]).splits["train"]


def alone(kind, text):
    """The model's raw output for one unpadded text."""
    [row] = kind.trunk.tokenizer.encode([text])
    inputs = {"ids": np.array([row.ids]), "segments": np.array([row.type_ids])}
    return kind.model({key: inputs[key] for key in kind.model.input}).numpy()[0]


def evaluated(job, kind, rows):
    data = building.batches.in_order(kind.examples(rows), 7)
    return dd.Trainer(job.registry, job.data).evaluate({kind.name: data})[kind.name]


def few(rows, step=4):
    return type(rows)(rows.inputs[::step], rows.targets[::step])


def test_classification(tmp_path):
    job, kind, rows = job_of(tmp_path, "intent")
    rows = few(rows)
    chances = special.softmax([alone(kind, text) for text in rows.inputs], 1)
    expected = {
        "loss": sklearn.log_loss(rows.targets, chances),
        "accuracy": sklearn.accuracy_score(rows.targets, chances.argmax(1)),
        "macro_f1": sklearn.f1_score(rows.targets, chances.argmax(1), average="macro"),
    }
    assert evaluated(job, kind, rows) == pytest.approx(expected, rel=1e-4)


def test_multilabel(tmp_path):
    job, kind, rows = job_of(tmp_path, "topics")
    rows = few(rows)
    chances = special.expit([alone(kind, text) for text in rows.inputs])
    actual = np.array([[label in some for label in (0, 1)] for some in rows.targets])
    expected = {
        f"{a}_f1": sklearn.f1_score(actual, chances > 0.5, average=a) for a in ("micro", "macro")
    }
    expected["loss"] = 2 * sklearn.log_loss(actual.ravel(), chances.ravel())
    assert evaluated(job, kind, rows) == pytest.approx(expected, rel=1e-4)


def test_regression_of_a_pair(tmp_path):
    job, kind, rows = job_of(tmp_path, "likeness")
    variance, rows = np.var(rows.targets), few(rows)
    predicted = np.array([alone(kind, pair) for pair in rows.inputs], np.float64)
    error = sklearn.mean_squared_error(rows.targets, predicted)
    expected = {
        "pearson": stats.pearsonr(rows.targets, predicted)[0],
        "spearman": stats.spearmanr(rows.targets, predicted)[0],
        **{"mse": error, "loss": error / variance},
    }
    assert evaluated(job, kind, rows) == pytest.approx(expected, rel=1e-3)
    assert list(kind.model.input) == ["ids", "segments"]


def test_tagging_scores_every_word_of_long_sentences(tmp_path):
    job, kind, rows = job_of(tmp_path, "animals")
    rows, logits = few(rows, 8), []
    for words in rows.inputs:
        pieces = [kind.trunk.tokenizer.encode([word])[0].ids[1:-1] for word in words]
        ids, firsts = sum(pieces, []), np.cumsum([0, *map(len, pieces)])[:-1]  # noqa: RUF017
        windows = (np.array([[2, *ids[at : at + 18], 3]]) for at in range(0, len(ids), 18))
        logits.append(np.concatenate([kind.model({"ids": w})[0, 1:-1] for w in windows])[firsts])
    actual = [[kind.labels[tag] for tag in tags] for tags in rows.targets]
    allowed = np.array([[1, 1, 1], [1, 1, 1], [1, 0, 1], [1, 0, 1]], bool)  # B, I, O and the start.
    predicted = [[kind.labels[tag] for tag in spans.likeliest(some, allowed)] for some in logits]
    chances = special.softmax(np.concatenate(logits), 1)
    expected = {
        "loss": sklearn.log_loss(np.concatenate(rows.targets), chances),
        "span_f1": seqeval.f1_score(actual, predicted),
        "accuracy": seqeval.accuracy_score(actual, predicted),
    }
    assert max(map(len, rows.inputs)) > 18
    assert evaluated(job, kind, rows) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("micro_batch", [None, 1])
@pytest.mark.slow
def test_embedding_has_all_negatives_and_no_repeated_text_among_them(tmp_path, micro_batch):
    job, kind, rows = job_of(tmp_path, "search")
    pairs = [("pay", "fly"), ("PAY", "cat"), ("save", "fly"), ("book", "save"), ("run", "the")]
    negatives = [["save", "the"], ["save", "the"], ["cat", "the"], ["fly", "cat", "fly", "the"]]
    negatives.append(["fly", "cat", "fly", "save"])
    losses = []
    for (query, match), others in zip(pairs, negatives, strict=True):
        logits = [20 * alone(kind, query) @ alone(kind, text) for text in (match, *others)]
        losses.append(special.logsumexp(logits) - logits[0])
    data = building.batches.in_order(kind.examples(type(rows)(pairs, [None] * 5)), 5)
    report = dd.Trainer(job.registry, data, micro_batch=micro_batch).train(1)
    assert report.metrics["search"]["loss"] == pytest.approx(np.mean(losses), rel=1e-4)


def test_balanced_weights_are_scikit_learns(tmp_path):
    _, kind, rows = job_of(tmp_path, "intent", each='class_weight = "balanced"', devices=1)
    rows = type(rows)(rows.inputs[14:40], rows.targets[14:40])
    kind.start_from(rows)
    examples = kind.examples(rows)
    [batch] = building.batches.in_order(examples, 26)
    weighted, plain = (kind._loss(batch, training)["loss"] for training in (True, False))
    expected = compute_sample_weight("balanced", rows.targets)[examples.shortest_first]
    np.testing.assert_allclose(weighted / plain, expected, rtol=1e-5)


def test_lora_trains_only_adapters_biases_and_the_head(tmp_path):
    _, kind, _ = job_of(tmp_path, "intent", "lora_rank = 2", devices=1)
    trained = [w for w in kind.model.trainable_weights if "_head/" not in w.path]
    assert {w.name for w in trained} == {"lora_kernel_a", "lora_kernel_b", "bias"}
    assert sum(w.name == "lora_kernel_a" for w in trained) == 6


@pytest.mark.parametrize(
    ("width", "depth", "rate"), [(384, 6, 2e-4), (768, 12, 5e-5), (1024, 24, 2e-5)]
)
def test_the_default_rate_falls_with_the_encoders_size(width, depth, rate):
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "intermediate_size": 4 * width}
    assert building.default_rate(Config(**CONFIG | sizes)) == pytest.approx(rate, rel=0.1)


def test_a_given_weight_of_1_is_that_of_an_average_task(tmp_path, caplog):
    path = write_job(tmp_path, ["intent", "likeness"], "max_length = 8")
    path.write_text(path.read_text().replace('"category"', '"category"\nweight = 1.0'))
    with caplog.at_level(logging.INFO, "distdispatch"):
        job = dd.job_from_file(path)
    assert job.registry.weights == pytest.approx({"intent": 1, "likeness": 1}, rel=0.05)
    assert "text(s) were cut at 8 tokens, which is max_length" in caplog.text
    assert job.epochs * sum(map(len, job.data.values())) >= 300  # Few rows get more epochs.
