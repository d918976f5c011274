"""Methods that merge fine-tunes, for the `on_conflict` of `merge` and `load_into`.

Each works on one tensor at a time. In the formulas, Δᵢ is source i minus the base, and aᵢ is that
source's `weight`. docs/fusing.md says what happens to tensors that a formula is not meant for.
"""

from typing import TYPE_CHECKING

from distdispatch.checks import checked_seed
from distdispatch.weights.methods.base import Method
from distdispatch.weights.methods.slerp import Slerp
from distdispatch.weights.methods.task_vectors import Dare, TaskArithmetic, Ties
from distdispatch.weights.source import PathLike, Source, as_source, finite_number

if TYPE_CHECKING:
    from distdispatch.weights.loading.soup import greedy_soup

__all__ = ["dare", "greedy_soup", "slerp", "task_arithmetic", "ties"]


def task_arithmetic(base: PathLike | Source, *, scale: float = 1.0) -> Method:
    """Adds up what each source changed: base + scale Σ aᵢΔᵢ. A negative weight undoes a task.

    >>> for name, w in {"base": [1.0, 1.0], "a": [3.0, 1.0], "b": [1.0, 0.0]}.items():
    ...     np.savez(name, w=w)
    >>> w, method = tf.Variable([0.0, 0.0]), dd.fusing.task_arithmetic("base.npz")
    >>> dd.load_into({"w": w}, ["a.npz", "b.npz"], on_conflict=method).combined, w.numpy().tolist()
    (['w'], [3.0, 0.0])

    Args:
        base: The weights that the sources were tuned from.
        scale: Multiplies the total change.

    Raises:
        TypeError: `base` is no source, or `scale` no number.
        ValueError: `scale` is not finite.
    """
    return TaskArithmetic(as_source(base), finite_number("scale", scale))


def ties(base: PathLike | Source, *, density: float, scale: float = 1.0) -> Method:
    """Trims each change, elects a sign for each value, and averages the changes that have it.

    Each Δ keeps its max(1, ⌊density · size⌋) largest magnitudes. The sign is that of Σ aᵢΔᵢ, zero
    counting as positive. The result is base + scale Σ aᵢΔᵢ / Σ aᵢ over the nonzero aᵢΔᵢ of that
    sign. This is mergekit's definition: it trims each tensor apart, and weighs before it elects.

    Args:
        base: The weights that the sources were tuned from.
        density: The share of each change to keep.
        scale: Multiplies the total change.

    Raises:
        TypeError: `base` is no source, or a setting no number.
        ValueError: `density` is not above 0 and at most 1, or `scale` is not finite.
    """
    return Ties(as_source(base), finite_number("scale", scale), _density(density))


def dare(
    base: PathLike | Source,
    *,
    density: float,
    scale: float = 1.0,
    seed: int = 0,
    elect: bool = False,
) -> Method:
    """Task arithmetic on changes of which each value is kept with probability `density`.

    Kept values are divided by `density`. With `elect`, only those with the sign of their sum are
    added. The draws depend on the seed, a source's place in the list and the base's name for the
    tensor, and so not on the order of the tensors.

    Args:
        base: The weights that the sources were tuned from.
        density: The probability with which a value is kept.
        scale: Multiplies the total change.
        seed: For the draws.
        elect: Whether to elect a sign for each value, as `ties` does.

    Raises:
        TypeError: `base` is no source, or a setting has the wrong type.
        ValueError: `density` is not above 0 and at most 1, `scale` is not finite, or `seed` is
            negative.
    """
    if elect not in (True, False):
        raise TypeError(f"elect must be True or False; got {elect!r}.")
    return Dare(
        base=as_source(base),
        scale=finite_number("scale", scale),
        density=_density(density),
        seed=checked_seed(seed),
        elect=bool(elect),
    )


def slerp(t: float) -> Method:
    """Goes along the arc from the first of two sources, at t=0, to the second, at t=1.

    With θ the angle between two whole tensors, the result is (sin((1 - t)θ) A + sin(tθ) B) / sin θ.
    Tensors that are almost parallel are interpolated linearly.

    Args:
        t: How far to go, from 0 to 1.

    Raises:
        TypeError: `t` is no number.
        ValueError: `t` is not from 0 to 1.
    """
    if not 0 <= finite_number("t", t) <= 1:
        raise ValueError(f"t must be from 0 to 1; got {t!r}.")
    return Slerp(float(t))


def _density(density: float) -> float:
    if not 0 < finite_number("density", density) <= 1:
        raise ValueError(f"density must be above 0 and at most 1; got {density!r}.")
    return float(density)


# The soup alone needs TensorFlow, which a merge of other formats should not wait for.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "greedy_soup":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from distdispatch.weights.loading.soup import greedy_soup

        return greedy_soup
