"""The Job of a job file. Importing this needs neither TensorFlow nor the `text` extra."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

from distdispatch.job import Job

if TYPE_CHECKING:
    from distdispatch.job_files.kinds import Kind
    from distdispatch.job_files.record import Record


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileJob(Job):
    """The launcher stores its `record` with the run. `kinds` has each entry's task."""

    record: "Record"
    kinds: Mapping[str, "Kind"]
