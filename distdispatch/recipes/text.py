"""Fine-tunes a pretrained BERT on a query's intent, its domain, and parts of speech."""

import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import keras
import numpy as np

import distdispatch as dd
from distdispatch.checks import whole_number
from distdispatch.encoders import model as encoders
from distdispatch.encoders import pretrained
from distdispatch.encoders.config import Config
from distdispatch.encoders.pretrained import ENCODER
from distdispatch.encoders.tokenizer import Tokenizer
from distdispatch.job_files import batches
from distdispatch.job_files.batches import Examples
from distdispatch.job_files.optimizer import HEADS_SPEED_UP, FineTuning
from distdispatch.recipes import text_corpora
from distdispatch.text import nearest_path

STEPS = 800
_LONGEST = 128
_WIDTHS = range(8, _LONGEST, 8)


def job(
    data_dir: str | os.PathLike[str] | None = None,
    *,
    encoder: str = ENCODER,
    batch_size: int = 32,
    learning_rate: float = 2e-4,
    steps: int = STEPS,
) -> dd.Job:
    """Returns the job that docs/text.md describes.

    Args:
        data_dir: A folder with CLINC150's two files and a .conllu treebank.
        encoder: An encoder's name on the Hugging Face Hub, or its folder.
        batch_size: The queries in a batch, over all devices.
        learning_rate: The trunk's peak rate.
        steps: The run's length, which the rates follow. The launcher's flags override it.

    Raises:
        FileNotFoundError: A data file or the encoder is missing.
        ValueError: One of them is malformed.
    """
    steps = whole_number("steps", steps, least=1)
    folder = _checked_folder(data_dir)
    queries, treebank = text_corpora.read_queries(folder), text_corpora.read_treebank(folder)
    found = pretrained.find(encoder, _LONGEST)
    trunk = encoders.load(found)
    encoders.freeze_words(trunk)

    def examples(split: str) -> dict[str, Examples]:
        rows, sentences = queries.splits[split], treebank[split]
        texts = batches.tokenized(found.tokenizer, [row.text for row in rows], with_segments=False)
        labels = {"intent": [row.intent for row in rows], "domain": [row.domain for row in rows]}
        return {
            name: Examples((texts.columns["ids"], np.array(some, np.int32)), texts.lengths)
            for name, some in labels.items()
        } | {"pos": _tagged(found.tokenizer, sentences, only_first=split == "train")}

    training = examples("train")
    tuning = FineTuning(learning_rate, learning_rate * HEADS_SPEED_UP, steps)
    classes = {"intent": queries.intents, "domain": queries.domains, "pos": text_corpora.TAGS}
    registry, data = dd.Registry(), {}
    for seed, (name, labels) in enumerate(classes.items()):
        model = _with_head(trunk, name, len(labels), found.config)
        loss = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
        accuracy = keras.metrics.SparseCategoricalAccuracy("accuracy")
        model.compile(tuning.optimizer, loss, weighted_metrics=[accuracy])
        labelled = training[name].columns[-1].values if name == "pos" else training[name].lengths
        registry.add(name, model, weight=int(np.count_nonzero(labelled)))
        # A sentence of the treebank is about twice as long as a query.
        rows = (batch_size + 1) // 2 if name == "pos" else batch_size
        data[name] = batches.shuffled(training[name], rows, seed, _WIDTHS)
    validation, test = (
        {n: batches.in_order(some, 4 * batch_size, _WIDTHS) for n, some in examples(s).items()}
        for s in ("val", "test")
    )
    return dd.Job(
        registry,
        data,
        train=True,
        steps=steps,
        policy=dd.policies.weighted(temperature=2),
        validation=dd.Validation(validation, every=200, monitor=mean_accuracy, mode="max"),
        eval_data=test,
        on_start=tuning.fit_to,
    )


def mean_accuracy(evaluation: Mapping[str, Mapping[str, float]]) -> float:
    return statistics.fmean(metrics["accuracy"] for metrics in evaluation.values())


def _tagged(
    tokenizer: Tokenizer, sentences: Sequence[text_corpora.Sentence], only_first: bool
) -> Examples:
    """Only a word's first piece has a weight."""
    words, tags = zip(*sentences, strict=True)
    ids, marks, _ = batches.windows(tokenizer, words, tags, only_first=only_first)
    labels = marks.with_values(np.maximum(marks.values, 0), 0)
    weights = marks.with_values((marks.values != batches.NO_LABEL).astype(np.float32), 0)
    return Examples((ids, labels, weights), ids.lengths)


def _with_head(trunk: keras.Model, name: str, classes: int, config: Config) -> keras.Model:
    ids = keras.Input((None,), dtype="int32", name="ids")
    features = trunk(ids) if name == "pos" else encoders.mean_over_tokens(trunk(ids), ids, config)
    head = keras.layers.Dense(classes, kernel_initializer="zeros", name=f"{name}_head")
    return keras.Model(ids, head(features), name=name)


def _checked_folder(data_dir: str | os.PathLike[str] | None) -> Path:
    contents = "data_small.json and domains.json of CLINC150, and a .conllu treebank"
    if not data_dir:
        raise ValueError(f"The text recipe needs --data_dir, a folder with {contents}.")
    folder = Path(data_dir).expanduser()
    if not folder.is_dir():
        remedy = nearest_path(folder) or f"--data_dir is a folder with {contents}."
        raise FileNotFoundError(f"There is no folder {str(folder)!r}. {remedy}")
    return folder
