"""AdamW for a pretrained encoder and new heads, with rates that follow the run's length."""

import math

import keras
from keras.optimizers.schedules import CosineDecay

_WARM_UP_SHARE = 0.05
_LAST_SHARE = 0.05  # Of the peak rate.
HEADS_SPEED_UP = 50  # The heads start untrained, so they need a higher rate than the encoder.


class FineTuning:
    """Each rate rises from 0 to its peak, then falls along a cosine.

    Attributes:
        optimizer: For all tasks. A head is a layer whose name ends with "_head".
    """

    def __init__(self, encoder_rate: float, heads_rate: float, steps: int) -> None:
        self._rates = {
            name: CosineDecay(0.0, decay_steps=1, alpha=_LAST_SHARE, warmup_target=peak)
            for name, peak in {"trunk": encoder_rate, "heads": heads_rate}.items()
        }
        self._usual_steps = steps
        self.fit_to(steps)
        parts = keras.optimizers.OptimizerMap(
            self._adamw("trunk"), {r".*_head/.*": self._adamw("heads")}
        )
        self.optimizer = keras.optimizers.MultiOptimizer(parts)

    def fit_to(self, steps: int | None) -> None:
        """Makes the rates end at this step."""
        steps = steps or self._usual_steps
        for rate in self._rates.values():
            rate.warmup_steps = math.ceil(steps * _WARM_UP_SHARE)
            rate.decay_steps = max(steps - rate.warmup_steps, 1)

    def _adamw(self, name: str) -> keras.Optimizer:
        rate = self._rates[name]
        part = keras.optimizers.AdamW(rate, weight_decay=0.01, global_clipnorm=1.0, name=name)
        part.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
        return part
