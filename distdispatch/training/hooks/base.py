"""What a hook is."""

import abc

from distdispatch.training.reporting.report import Report


class Hook(abc.ABC):
    """Work that is done between steps. On a cluster, every worker has hooks of the same cadences.

    Attributes:
        every: It is due at each multiple of this. None means at the end of every loop.
        at_end: Whether it is also due at the step that `train` was to reach.
        ends_loop: Whether its steps also end a loop, so that the log has a line for them.
        name: Its key in the checkpoint. If a run ends after a hook with a name fell due and before
            it returned, it is called at the start of the next.
    """

    every: int | None = None
    at_end = False
    ends_loop = False
    name: str | None = None

    def before_span(self, step: int) -> None:  # noqa: B027  Few hooks need it.
        """Called before the steps from `step` on are run."""

    @abc.abstractmethod
    def __call__(self, report: Report) -> None:
        """Does the work. The report's metrics cover the steps since the hook was last due."""
