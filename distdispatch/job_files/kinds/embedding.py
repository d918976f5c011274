"""A vector for a text, which lies nearest to that of the text that belongs with it."""

import keras
import numpy as np
import tensorflow as tf

from distdispatch.job_files import scores
from distdispatch.job_files.batches import Examples
from distdispatch.job_files.kinds.base import Arrays, Kind, Tensors
from distdispatch.job_files.reading import Rows
from distdispatch.step.per_row import whole_batch

_SCALE = 20.0  # Of cosines, before the softmax.
_NEVER = -1e4


class Embedding(Kind):
    """The second texts of a batch's other pairs are the negatives."""

    monitored = "mrr"
    output = "vector"

    def examples(self, rows: Rows) -> Examples:
        first, second = (self._tokenized(texts) for texts in zip(*rows.inputs, strict=True))
        numbers: dict[bytes, int] = {}  # Texts with the same tokens are the same to the encoder.
        columns = {"ids": first.columns["ids"], "match": second.columns["ids"]}
        for key, texts in list(columns.items()):
            found = (numbers.setdefault(row.tobytes(), len(numbers)) for row in texts.rows())
            columns[f"{key}_number"] = np.fromiter(found, np.int64)
        return Examples(columns, first.lengths + second.lengths, first.cut + second.cut)

    def columns(self, top: int) -> dict[str, object]:
        return {"": list[float]}

    def scores(self, outputs: Arrays) -> dict[str, float]:
        keys = ("queries", "matches", "query_ids", "match_ids")
        ranks = scores.ranks_of_matches(*map(outputs.__getitem__, keys))
        return {"mrr": float(np.mean(1 / ranks)), "recall_at_1": float(np.mean(ranks == 1))}

    def _head(self, hidden: keras.KerasTensor, ids: keras.KerasTensor) -> keras.KerasTensor:
        return keras.layers.UnitNormalization()(self._pooled(hidden, ids))

    def _loss(self, batch: Tensors, training: bool) -> dict[str, object]:
        pairs = whole_batch(
            {
                "queries": self._call({"ids": batch["ids"]}, training),
                "matches": self._call({"ids": batch["match"]}, training),
                "query_ids": batch["ids_number"],
                "match_ids": batch["match_number"],
            }
        )
        queries, matches = pairs["query_ids"], pairs["match_ids"]
        # A text is no negative for a query that it is paired with in any row, nor for itself.
        same_query, same_match = (
            tf.cast(tf.equal(ids[:, None], ids), tf.float32) for ids in (queries, matches)
        )
        is_excused = (tf.matmul(same_query, same_match) > 0) | tf.equal(queries[:, None], matches)
        logits = _SCALE * tf.matmul(pairs["queries"], pairs["matches"], transpose_b=True)
        own = _SCALE * tf.reduce_sum(pairs["queries"] * pairs["matches"], 1)
        others = tf.where(is_excused, _NEVER, logits)
        losses = tf.reduce_logsumexp(tf.concat([own[:, None], others], 1), 1) - own
        return {"loss": losses, "outputs": pairs}

    def _answer(self, raw: keras.KerasTensor) -> keras.KerasTensor:
        return raw
