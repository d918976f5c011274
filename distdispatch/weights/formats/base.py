"""An open weights file of any format, and the error for one that cannot be read."""

import abc
import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from distdispatch.weights.formats import conv1d
from distdispatch.weights.layer_names import did_you_mean
from distdispatch.weights.tensors import Place, Tensor, Value, as_array, plain_name

_KERAS_PATH = re.compile(r"(sequential|functional)(_\d+)?/[^/]+/")
_TORCH_NAME = re.compile(r"(^|[./])(weight|in_proj_weight|running_var|weight_ih_l0)$")


class WeightFile(Mapping[str, np.ndarray]):
    """A lazy mapping from names to arrays. It may be used in a `with` block, or just dropped."""

    format: str
    is_one_model = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = [path]
        self.model_name: str | None = None
        self.tensors: dict[str, Tensor] = {}
        self.entries: list[str] = []  # Of a run, those that have a model.
        self.is_from_torch = False  # The file itself says so.
        self._open = contextlib.ExitStack()

    @abc.abstractmethod
    def _read(self, name: str) -> Value: ...

    def read(self, name: str) -> Value:
        """Returns an array, or a TensorFlow tensor where that saves a copy."""
        with as_unreadable(self.path):
            return self._read(name)

    def looks_like_torch(self) -> bool:
        names = (
            name for name, tensor in self.tensors.items() if not (tensor.place or tensor.route)
        )
        return self.is_from_torch or any(map(_TORCH_NAME.search, names))

    @functools.cached_property
    def conv1d_kernels(self) -> set[str]:
        """The names of the PyTorch kernels that are stored as (in, out), as GPT-2's are."""
        with as_unreadable(config := self.path.parent / "config.json"):
            return conv1d.kernels(self.tensors.values(), config)

    def lora_scale(self, name: str) -> float | None:
        """Returns what the product of a LoRA factor is multiplied by, if the file records it."""
        place = self.tensors[name].place
        return place.lora_scale if place else None

    def close(self) -> None:
        self._open.close()

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise KeyError(
                f"{self.path} holds no {name!r}. {did_you_mean(str(name), self)}".strip()
            )
        return as_array(self.read(name if name in self.tensors else plain_name(name)))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self.tensors or plain_name(name) in self.tensors)

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __enter__(self) -> "WeightFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{self.format} {str(self.path)!r} with {len(self)} tensors>"

    def _add(self, tensor: Tensor) -> None:
        if tensor.name in self.tensors:
            raise UnreadableError(self.path, f"it holds {tensor.name!r} twice")
        if tensor.place is None and not tensor.is_optimizer and _KERAS_PATH.match(tensor.name):
            tensor = dataclasses.replace(tensor, place=Place.from_name(tensor.name))
        self.tensors[tensor.name] = tensor

    def _require_room(self, tensors: Iterable[Tensor], room: int) -> None:
        if (claimed := sum(tensor.nbytes for tensor in tensors)) > room:
            reason = f"it claims {claimed:,} bytes of data and can hold {room:,}; is it cut short?"
            raise UnreadableError(self.path, reason)


class UnreadableError(ValueError):
    """A file is damaged, or holds no weights."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read {path}: {reason}{'' if reason[-1:] in '.?' else '.'}")


@contextlib.contextmanager
def as_unreadable(path: Path) -> Iterator[None]:
    """Names the file in whatever a format's library raises about its content."""
    try:
        yield
    except (UnreadableError, ImportError, PermissionError, MemoryError):
        raise
    except Exception as error:
        detail = re.sub(r"\{\{.*?\}\}|\s+", " ", str(error)).strip()[:300]
        raise UnreadableError(path, f"it is damaged or cut short ({detail})") from error
