"""A shard's place in the batch, and the ops that turn one kind of tensor into another."""

import dataclasses
import functools

import tensorflow as tf

from distdispatch.engines.stages import AllReduce


def scaled(size: tf.Tensor, rows: tf.Tensor, own_rows: tf.Tensor) -> tf.Tensor:
    """Returns size * rows / own_rows, in an order that cannot overflow."""
    rows, own_rows = tf.cast(rows, size.dtype), tf.cast(own_rows, size.dtype)
    return size // own_rows * rows + size % own_rows * rows // own_rows


def take(tensor: tf.Tensor, axis: int, start: tf.Tensor, size: tf.Tensor, roll: bool) -> tf.Tensor:
    """Slices along an axis. XLA compiles a slice again for each `start`, and a roll only once."""
    before = (slice(None),) * axis
    if roll:
        return tf.roll(tensor, -start, axis)[(*before, slice(size))]
    return tensor[(*before, slice(start, start + size))]


@dataclasses.dataclass
class Place:
    """Scalars of the graph being traced.

    A shard is never empty. One that would be holds a copy of some row, which counts for nothing,
    and its `first_row` is `total_rows`.

    Attributes:
        all_reduces: The sums over the shards that the graph waits for.
        has_open_width: Whether shards exchange a tensor whose width depends on their padding.
    """

    first_row: tf.Tensor
    own_rows: tf.Tensor
    total_rows: tf.Tensor
    all_reduces: list[AllReduce] = dataclasses.field(default_factory=list)
    has_open_width: bool = False

    @functools.cached_property
    def start(self) -> tf.Tensor:
        return self.first_row % tf.maximum(self.total_rows, 1)

    @functools.cached_property
    def _is_first(self) -> tf.Tensor:
        return tf.equal(self.first_row, 0)

    @functools.cached_property
    def _counts(self) -> tf.Tensor:
        return self.first_row < self.total_rows

    def whole_size(self, size: tf.Tensor) -> tf.Tensor:
        """Takes a size that grows with the shard's rows, and returns the whole batch's."""
        return scaled(size, self.total_rows, self.own_rows)

    def mean_as_term(self, mean: tf.Tensor) -> tf.Tensor:
        wide = tf.float64 if mean.dtype == tf.float64 else tf.float32
        share = tf.cast(self.own_rows, wide) / tf.cast(tf.maximum(self.total_rows, 1), wide)
        return mean * tf.cast(share, mean.dtype)

    def same_as_term(self, same: tf.Tensor) -> tf.Tensor:
        """The first shard brings all of it."""
        return _zero_unless(self._is_first, same)

    def rows_as_term(self, rows: tf.Tensor, axis: int) -> tf.Tensor:
        """Lays the shard's rows at their place among zeros."""
        self.has_open_width |= rows.shape.as_list().count(None) > 1
        # GPUs move numbers of these types only.
        wide = rows if rows.dtype.is_floating else tf.cast(rows, tf.int64)
        shape = tf.unstack(tf.shape(rows))
        size, shape[axis] = shape[axis], self.whole_size(shape[axis]) - shape[axis]
        padded = tf.concat([wide, tf.zeros(shape, wide.dtype)], axis)
        term = tf.cast(tf.roll(padded, scaled(size, self.start, self.own_rows), axis), rows.dtype)
        term.set_shape(rows.shape)
        return term

    def own_part(self, whole: tf.Tensor, axis: int) -> tf.Tensor:
        """Returns the shard's rows of a tensor that has the whole batch's, or one to broadcast."""
        size, total = tf.shape(whole)[axis], tf.maximum(self.total_rows, 1)
        own = tf.maximum(scaled(size, self.own_rows, total), 1)
        part = take(whole, axis, scaled(size, self.start, total), own, roll=True)
        part.set_shape(whole.shape)
        return part

    def counted(self, term: tf.Tensor) -> tf.Tensor:
        """Returns a term of a sum over the shards, or zeros on a shard that only holds a copy."""
        return _zero_unless(self._counts, term)

    def total(self, term: tf.Tensor) -> tf.Tensor:
        """Returns the sum over the shards. Its gradient is a sum over the shards too."""
        return self._all_reduce(self.counted(term))

    def _all_reduce(self, term: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def summed(value: tf.Tensor) -> tuple[tf.Tensor, object]:
            received = tf.compat.v1.placeholder(value.dtype, value.shape, "all_reduce")
            self.all_reduces.append(AllReduce(tf.identity(value), received))
            return received, lambda gradient: self._all_reduce(tf.convert_to_tensor(gradient))

        return summed(term)


def _zero_unless(holds: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    # A product would keep NaN and infinity.
    return tf.where(holds, tensor, tf.zeros([], tensor.dtype))
