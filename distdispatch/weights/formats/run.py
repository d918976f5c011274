"""A Trainer's run directory, or one of its checkpoints."""

import collections
import logging
from pathlib import Path

import numpy as np

from distdispatch import run_format
from distdispatch.weights.formats.base import UnreadableError, WeightFile
from distdispatch.weights.layer_names import snake_case
from distdispatch.weights.tensors import Link, Place, Tensor

_logger = logging.getLogger("distdispatch")


class RunFile(WeightFile):
    """Names are layer names, behind the entry's name where several entries use one."""

    format = "distdispatch run"
    is_one_model = False

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._checkpoint = _newest_sound(path) if path.is_dir() else run_format.Checkpoint(path)
        self._open.callback(self._checkpoint.close)
        self.files = [self._checkpoint.path]
        self.entries = [model["entry"] for model in self._checkpoint.manifest["models"]]
        records = self._checkpoint.manifest["variables"]
        places: dict[int, Place] = {}
        aliases = collections.defaultdict(list)
        models = self._checkpoint.manifest["models"]
        lists = [[weight["variable"] for weight in model["weights"]] for model in models]
        is_in_order = all(indices == sorted(indices) for indices in lists)  # Sharing can break it.
        for model in models:
            counts = collections.Counter(str(weight["layers"]) for weight in model["weights"])
            for weight in model["weights"]:
                chain = tuple(Link(name, snake_case(kind)) for name, kind in weight["layers"])
                variable = records[weight["variable"]]["name"].rpartition("/")[2]
                among = counts[str(weight["layers"])]
                place = Place(chain, variable, weight["position"], among, weight.get("lora_scale"))
                if is_in_order:
                    place = place._replace(order=weight["variable"])
                places.setdefault(weight["variable"], place)
                aliases[weight["variable"]].append("/".join([model["entry"], *place.parts]))
        uses = collections.Counter(record["name"] for record in records)
        clashing = {name.split("/")[0] for name, count in uses.items() if count > 1}
        self._indices = {}
        for index, record in enumerate(records):
            name, own = record["name"], places.get(index)
            is_state = record["role"] != "model"
            if is_state:
                name = "/".join(filter(None, [record["role"], record["entry"], name]))
            elif name.split("/")[0] in clashing:
                name = f"{record['entry']}/{name}"
                own = own and own._replace(chain=(Link.folder(record["entry"]), *own.chain))
            name = name if name not in self.tensors else f"{name}_{index}"
            shape, also = tuple(record["shape"]), tuple(aliases[index])
            self._add(Tensor(name, shape, record["dtype"], is_state, own, aliases=also))
            self._indices[name] = index
        self._require_room(self.tensors.values(), self._checkpoint.path.stat().st_size)

    def _read(self, name: str) -> np.ndarray:
        return self._checkpoint.array(self._indices[name])


def _newest_sound(directory: Path) -> run_format.Checkpoint:
    for path in run_format.list_checkpoints(directory):
        try:
            return run_format.Checkpoint(path)
        except run_format.DamagedError as error:
            _logger.warning("%s Trying the checkpoint before it.", error)
    raise UnreadableError(directory, "the run has no sound checkpoint")
