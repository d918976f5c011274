"""tf.data pipelines of every kind that a resume treats differently."""

import numpy as np
import tensorflow as tf

Dataset = tf.data.Dataset
numbers = Dataset.range


def shuffled(size=11, buffer=None, seed=1):
    return numbers(size).shuffle(buffer or size, seed=seed)


def labelled(shift=0, buffer=11, dtype="int64"):
    x = np.arange(11, dtype=dtype)
    return Dataset.from_tensor_slices((x, x + shift)).cache().shuffle(buffer, seed=1).batch(4)


def sentences():
    return shuffled().map(lambda n: tf.range(n % 4 + 1, dtype=tf.int64) + 10 * n)


def in_python(n):
    return tf.ensure_shape(tf.numpy_function(np.negative, [n], tf.int64), [])


# A stream reads these in the order of `iter(dataset.repeat())`.
PLAIN = {
    "unshuffled": lambda: numbers(11).batch(4),
    "shuffled": lambda: shuffled().batch(4),
    "prefetched": lambda: shuffled(buffer=5).batch(4).prefetch(2),
    "cached": lambda: numbers(11).cache().shuffle(11, seed=1).batch(4).prefetch(-1),
    "cached order": lambda: shuffled().cache().batch(4),
    "twice": lambda: shuffled().batch(4).repeat(2),
    "endless": lambda: shuffled(buffer=5).repeat().map(tf.negative, 2).batch(4).prefetch(1),
    "endless buffer": lambda: numbers(11).repeat().shuffle(5, seed=1).batch(4),
    "taken": lambda: shuffled().take(7).map(tf.negative, 2).batch(3, num_parallel_calls=2),
    "filtered": lambda: shuffled(buffer=5).filter(lambda n: n % 5 > 0).batch(3),
    "joined": lambda: numbers(3).concatenate(shuffled(8)).batch(4),
    "zipped": lambda: Dataset.zip({"a": shuffled(), "b": shuffled(seed=2)}).take(9).batch(4),
    "padded": lambda: sentences().padded_batch(3, padding_values=np.int64(-1)),
    "bucketed": lambda: sentences().bucket_by_sequence_length(tf.size, [3], [3, 2]),
    "ragged": lambda: sentences().ragged_batch(3),
    "scanned": lambda: shuffled().scan(np.int64(0), lambda a, n: (a + n, a)).shard(2, 1).batch(2),
    "windowed": lambda: shuffled().window(3).flat_map(lambda w: w.batch(3)).unbatch().batch(4),
    "sampled": lambda: Dataset.sample_from_datasets(
        [shuffled(buffer=4).repeat(), numbers(20, 23).repeat()],
        seed=1,
        rerandomize_each_iteration=True,
    ).batch(4),
    "python": lambda: shuffled().map(in_python).batch(4),
}
# Their first shuffle opens only when it is read, and starts an epoch further on.
CHAINED = {
    "chained": lambda: shuffled().batch(2).shuffle(3, seed=2),
    "chained python": lambda: shuffled().map(in_python).shuffle(3, seed=2).batch(4),
    "python after chain": lambda: shuffled().shuffle(3, seed=2).map(in_python).batch(4),
    "files": lambda: (
        shuffled(4)
        .interleave(lambda i: numbers(3 * i, 3 * i + 3).shuffle(3, seed=2), 2, num_parallel_calls=2)
        .shuffle(5, seed=3)
        .batch(5)
    ),
}
PIPELINES = PLAIN | CHAINED


def as_lists(batch):
    return [
        leaf.to_list() if isinstance(leaf, tf.RaggedTensor) else leaf.numpy().tolist()
        for leaf in tf.nest.flatten(batch)
    ]


def take(stream, count):
    return [as_lists(stream.next()) for _ in range(count)]
