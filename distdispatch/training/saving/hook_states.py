"""What hooks leave for the checkpoint to keep."""

import dataclasses
from typing import Any

import numpy as np

from distdispatch.run_format import Record
from distdispatch.training.saving.directory import Saved


@dataclasses.dataclass
class HookStates:
    """A hook writes here after each call. The state of a hook that is absent is passed on.

    Attributes:
        values: JSON, by the hook's name.
        arrays: What is too large for JSON, by the hook's name.
        owed: The hooks that are due at this step and have not returned yet.
    """

    values: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    arrays: dict[str, list[np.ndarray]] = dataclasses.field(default_factory=dict)
    owed: list[str] = dataclasses.field(default_factory=list)

    def as_variables(self) -> list[tuple[Record, np.ndarray]]:
        pairs = []
        for name, arrays in self.arrays.items():
            for index, array in enumerate(arrays):
                record = Record(
                    name=f"{name}/{index}",
                    role="callback",
                    entry=None,
                    shape=list(array.shape),
                    dtype=array.dtype.name,
                    key=f"callback/{name}/{index}",
                )
                pairs.append((record, array))
        return pairs

    def restore(self, saved: Saved) -> None:
        self.values = saved.manifest.get("hooks", {})
        self.owed = saved.manifest.get("owed", [])
        records = saved.records
        places = {i: i for i, record in enumerate(records) if record["role"] == "callback"}
        for index, array in saved.values(places):
            name = records[index]["name"].rpartition("/")[0]
            self.arrays.setdefault(name, []).append(array.copy())
