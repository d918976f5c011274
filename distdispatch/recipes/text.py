"""Fine-tunes a pretrained BERT on a query's intent, its domain, and parts of speech."""

import math
import os
import statistics
from collections.abc import Mapping
from pathlib import Path

import keras
from keras import layers, ops
from keras.optimizers.schedules import CosineDecay

import distdispatch as dd
from distdispatch.checks import whole_number
from distdispatch.recipes import text_batches, text_corpora, text_encoder, text_pretrained
from distdispatch.recipes.text_pretrained import ENCODER
from distdispatch.text import nearest_path

STEPS = 800
_WARM_UP_SHARE = 0.05
_HEADS_SPEED_UP = 50  # The heads start untrained, so they need a higher rate than the trunk.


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
        encoder: A BERT's name on the Hugging Face Hub, or its folder.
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
    pretrained = text_pretrained.find(encoder)
    trunk = text_encoder.load(pretrained)
    # The word vectors are half of the weights, and a small corpus holds few of the words.
    trunk.get_layer("word_embeddings").trainable = False

    def examples(split: str) -> dict[str, text_batches.Examples]:
        rows = queries.splits[split]
        texts = [row.text for row in rows]
        return {
            "intent": text_batches.classified(pretrained, texts, [row.intent for row in rows]),
            "domain": text_batches.classified(pretrained, texts, [row.domain for row in rows]),
            "pos": text_batches.tagged(pretrained, treebank[split], cut=split == "train"),
        }

    training = examples("train")
    trunk_rate, heads_rate = _schedule(learning_rate), _schedule(learning_rate * _HEADS_SPEED_UP)
    optimizer = _optimizer(trunk_rate, heads_rate)

    def fit_rates_to(length: int | None) -> None:
        length = length or steps
        for rate in (trunk_rate, heads_rate):
            rate.warmup_steps = math.ceil(length * _WARM_UP_SHARE)
            rate.decay_steps = max(length - rate.warmup_steps, 1)

    fit_rates_to(steps)
    classes = {"intent": queries.intents, "domain": queries.domains, "pos": text_corpora.TAGS}
    registry, data = dd.Registry(), {}
    for seed, (name, labels) in enumerate(classes.items()):
        model = _with_head(trunk, name, len(labels), pretrained.config.pad_token_id)
        loss = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
        accuracy = keras.metrics.SparseCategoricalAccuracy("accuracy")
        model.compile(optimizer, loss, weighted_metrics=[accuracy])
        registry.add(name, model, weight=training[name].label_count)
        # A sentence of the treebank is about twice as long as a query.
        rows = (batch_size + 1) // 2 if name == "pos" else batch_size
        data[name] = text_batches.shuffled(training[name], rows, seed)
    validation, test = (
        {name: text_batches.in_order(some, 4 * batch_size) for name, some in examples(s).items()}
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
        on_start=fit_rates_to,
    )


def mean_accuracy(evaluation: Mapping[str, Mapping[str, float]]) -> float:
    return statistics.fmean(metrics["accuracy"] for metrics in evaluation.values())


def _with_head(trunk: keras.Model, name: str, classes: int, pad: int) -> keras.Model:
    ids = keras.Input((None,), dtype="int32", name="ids")
    features = trunk(ids)
    if name != "pos":
        features = layers.GlobalAveragePooling1D()(features, mask=ops.not_equal(ids, pad))
    logits = layers.Dense(classes, kernel_initializer="zeros", name=f"{name}_head")(features)
    return keras.Model(ids, logits, name=name)


def _schedule(peak: float) -> CosineDecay:
    """Rises from 0 to `peak`, then falls along a cosine. The job sets how long each part takes."""
    return CosineDecay(0.0, decay_steps=1, alpha=0.05, warmup_target=peak)


def _optimizer(trunk_rate: CosineDecay, heads_rate: CosineDecay) -> keras.Optimizer:
    def adamw(name: str, rate: CosineDecay) -> keras.Optimizer:
        part = keras.optimizers.AdamW(rate, weight_decay=0.01, global_clipnorm=1.0, name=name)
        part.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
        return part

    heads = {r".*_head/.*": adamw("heads", heads_rate)}
    parts = keras.optimizers.OptimizerMap(adamw("trunk", trunk_rate), heads)
    return keras.optimizers.MultiOptimizer(parts)


def _checked_folder(data_dir: str | os.PathLike[str] | None) -> Path:
    contents = "data_small.json and domains.json of CLINC150, and a .conllu treebank"
    if not data_dir:
        raise ValueError(f"The text recipe needs --data_dir, a folder with {contents}.")
    folder = Path(data_dir).expanduser()
    if not folder.is_dir():
        remedy = nearest_path(folder) or f"--data_dir is a folder with {contents}."
        raise FileNotFoundError(f"There is no folder {str(folder)!r}. {remedy}")
    return folder
