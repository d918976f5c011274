"""Each kind of task: its examples, its head, its loss, its metrics and its answers."""

from distdispatch.job_files.kinds.base import Kind
from distdispatch.job_files.kinds.classification import Classification
from distdispatch.job_files.kinds.embedding import Embedding
from distdispatch.job_files.kinds.multilabel import Multilabel
from distdispatch.job_files.kinds.regression import Regression
from distdispatch.job_files.kinds.tagging import Tagging

KINDS: dict[str, type[Kind]] = {
    "classification": Classification,
    "multilabel": Multilabel,
    "regression": Regression,
    "tagging": Tagging,
    "embedding": Embedding,
}
