# The public names. Type checkers read this file, and so does __init__.py at run time.

from . import fusing as fusing
from . import layers as layers
from . import policies as policies
from . import testing as testing
from .calling.dispatcher import Dispatcher as Dispatcher
from .calling.dispatcher import Result as Result
from .devices.cluster.strategy import cluster_strategy as cluster_strategy
from .devices.local import mirrored_strategy as mirrored_strategy
from .exporting.saved_model import export as export
from .feeding import Feeder as Feeder
from .feeding import slices as slices
from .group.model_group import ModelGroup as ModelGroup
from .group.model_group import Prediction as Prediction
from .job import Job as Job
from .job_files.building import job_from_file as job_from_file
from .layers import RandomChoice as RandomChoice
from .policies.planning import plan as plan
from .policies.planning import probabilities as probabilities
from .registry import Registry as Registry
from .step.objective import Objective as Objective
from .step.per_row import per_row as per_row
from .step.per_row import whole_batch as whole_batch
from .training.hooks.callbacks import Callback as Callback
from .training.hooks.validation import Validation as Validation
from .training.reporting.report import Report as Report
from .training.trainer import Trainer as Trainer
from .weights.formats.detect import open_weights as open_weights
from .weights.loading.load import load_into as load_into
from .weights.merging.merge import merge as merge
from .weights.report import FuseReport as FuseReport
from .weights.source import Source as Source

__version__: str
