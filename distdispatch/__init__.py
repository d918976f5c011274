"""Pick one of several functions or models per step, and run or train it across devices.

Names are imported on first use, so TensorFlow is not loaded until one of them needs it.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distdispatch import fusing, layers, policies, testing
    from distdispatch.calling.dispatcher import Dispatcher, Result
    from distdispatch.devices.cluster.strategy import cluster_strategy
    from distdispatch.devices.local import mirrored_strategy
    from distdispatch.engines.meetings import whole_batch
    from distdispatch.feeding import Feeder, slices
    from distdispatch.group.model_group import ModelGroup, Prediction
    from distdispatch.job import Job
    from distdispatch.layers import RandomChoice
    from distdispatch.policies.planning import plan, probabilities
    from distdispatch.registry import Registry
    from distdispatch.training.hooks.callbacks import Callback
    from distdispatch.training.hooks.validation import Validation
    from distdispatch.training.objective import Objective
    from distdispatch.training.reporting.report import Report
    from distdispatch.training.step.per_row import per_row
    from distdispatch.training.trainer import Trainer
    from distdispatch.weights.formats.detect import open_weights
    from distdispatch.weights.loading.load import load_into
    from distdispatch.weights.merging.merge import merge
    from distdispatch.weights.report import FuseReport
    from distdispatch.weights.source import Source

__version__ = "0.1.0"

__all__ = [
    "Callback",
    "Dispatcher",
    "Feeder",
    "FuseReport",
    "Job",
    "ModelGroup",
    "Objective",
    "Prediction",
    "RandomChoice",
    "Registry",
    "Report",
    "Result",
    "Source",
    "Trainer",
    "Validation",
    "cluster_strategy",
    "fusing",
    "layers",
    "load_into",
    "merge",
    "mirrored_strategy",
    "open_weights",
    "per_row",
    "plan",
    "policies",
    "probabilities",
    "slices",
    "testing",
    "whole_batch",
]

_SUBMODULES = ("fusing", "layers", "policies", "testing")
_HOMES = {
    "Callback": "training.hooks.callbacks",
    "Dispatcher": "calling.dispatcher",
    "Feeder": "feeding",
    "FuseReport": "weights.report",
    "Job": "job",
    "ModelGroup": "group.model_group",
    "Objective": "training.objective",
    "Prediction": "group.model_group",
    "RandomChoice": "layers",
    "Registry": "registry",
    "Report": "training.reporting.report",
    "Result": "calling.dispatcher",
    "Source": "weights.source",
    "Trainer": "training.trainer",
    "Validation": "training.hooks.validation",
    "cluster_strategy": "devices.cluster.strategy",
    "load_into": "weights.loading.load",
    "merge": "weights.merging.merge",
    "mirrored_strategy": "devices.local",
    "open_weights": "weights.formats.detect",
    "per_row": "training.step.per_row",
    "plan": "policies.planning",
    "probabilities": "policies.planning",
    "slices": "feeding",
    "whole_batch": "engines.meetings",
}

# Hidden from type checkers, which would otherwise accept every misspelled name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return sorted(__all__)
