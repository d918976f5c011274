"""Ends a call of `train` before its last step, on every worker at once."""

from collections.abc import Callable

from distdispatch.devices.cluster.messages import Exchange


class Stopping:
    """Takes requests to stop, from any thread or signal handler.

    Args:
        set_stopping: Gets whether the running span should end after its present step.

    Attributes:
        signal: The number of the signal that asked for the stop, or 0.
    """

    def __init__(self, set_stopping: Callable[[bool], None], exchange: Exchange) -> None:
        self._set_stopping, self._exchange = set_stopping, exchange
        self.signal, self._is_requested = 0, False

    def clear(self) -> None:
        self.signal, self._is_requested = 0, False
        self._set_stopping(False)

    def request(self) -> None:
        self._is_requested = True
        self._set_stopping(True)

    def on_signal(self, number: int) -> None:
        self.signal = number
        self.request()

    def should_stop(self, hooks_want_it: bool) -> bool:
        """Returns whether any worker wants to stop. One worker's signal becomes everyone's."""
        shared = self._exchange.share([self._is_requested or hooks_want_it, self.signal])
        requests, numbers = zip(*shared, strict=True)
        self.signal = max(*numbers, self.signal)
        return any(requests)
