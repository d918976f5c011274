"""What every format is read into: named tensors, and where each sat in a Keras model."""

import abc
import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

from distdispatch.text import suggestion

VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
NOTE_FORMAT = 1
# Deflate cannot shrink data further, so a header that claims more is false.
MOST_COMPRESSION = 1100
_KERAS_PATH = re.compile(r"(sequential|functional)(_\d+)?/[^/]+/")


class Link(NamedTuple):
    """One layer on the way from a model to a variable."""

    name: str | None
    kind: str | None = None  # The class, in snake case.
    key: str | None = None  # Where Keras 3 stores it in its parent, such as "layers/dense_1".
    pinned: bool = False  # The user chose this name, so it is an identity whatever it looks like.

    @property
    def label(self) -> str:
        return self.name or (self.key or "").rpartition("/")[2]

    @classmethod
    def folder(cls, name: str) -> "Link":
        """What keeps one of several models in a file apart from the others."""
        return cls(name, "model", pinned=True)

    @property
    def is_folder(self) -> bool:
        return self == self.folder(self.label)


class Place(NamedTuple):
    """Where a variable sits in a Keras model. A format may know its name, its position or both."""

    chain: tuple[Link, ...]
    variable: str | None = None
    position: int | None = None
    among: int | None = None  # How many variables its layer has.

    @property
    def parts(self) -> list[str]:
        return [*(link.label for link in self.chain), self.variable or str(self.position)]

    @classmethod
    def from_name(cls, name: str, pinned: bool = False) -> "Place":
        *layers, last = re.sub(r"/vars(?=/\d+$)", "", name).split("/")
        chain = tuple(Link(layer, pinned=pinned) for layer in layers)
        return cls(chain, None, int(last)) if last.isdecimal() else cls(chain, last)

    def to_note(self) -> str:
        return json.dumps({"format": NOTE_FORMAT, **self._asdict()})

    @classmethod
    def from_note(cls, note: str | bytes | None) -> "Place | None":
        """Reads what `merge` wrote beside a tensor. Other programs' notes give None."""
        try:
            fields = json.loads(note or "")
            version = fields.pop("format")
            place = cls(**{**fields, "chain": tuple(Link(*link) for link in fields["chain"])})
        except (ValueError, TypeError, KeyError, AttributeError):
            return None
        return place if version == NOTE_FORMAT else None


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor's metadata."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    is_optimizer: bool = False
    place: Place | None = None
    route: str | None = None  # In an object checkpoint, the attributes that lead to it.
    aliases: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """A string counts as one byte, since its length is not in the metadata."""
        return self.size * (
            1 if self.dtype in ("string", "object") else np.dtype(self.dtype).itemsize
        )

    @property
    def layer_name(self) -> str | None:
        return "/".join(self.place.parts) if self.place else None


# What a writer takes: a tensor's metadata, and a function that reads its value.
Pending = tuple[Tensor, Callable[[], Any]]


class WeightFile(Mapping[str, np.ndarray]):
    """A lazy mapping from names to arrays. It may be used in a `with` block, or just dropped."""

    format: str
    is_one_model = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = [path]
        self.model_name: str | None = None
        self.tensors: dict[str, Tensor] = {}
        self._open = contextlib.ExitStack()

    @abc.abstractmethod
    def _read(self, name: str) -> Any: ...

    def read(self, name: str) -> Any:
        """Returns an array, or a TensorFlow tensor where that saves a copy."""
        with blaming(self.path):
            return self._read(name)

    def close(self) -> None:
        self._open.close()

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise KeyError(f"{self.path} holds no {name!r}. {suggestion(str(name), self)}")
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
def blaming(path: Path) -> Iterator[None]:
    """Names the file in whatever a format's library raises about its content."""
    try:
        yield
    except (UnreadableError, ImportError, PermissionError, MemoryError):
        raise
    except Exception as error:
        detail = re.sub(r"\{\{.*?\}\}|\s+", " ", str(error)).strip()[:300]
        raise UnreadableError(path, f"it is damaged or cut short ({detail})") from error


def plain_name(name: str) -> str:
    """Drops TensorFlow's suffixes, and undoes the backslashes of files saved on Windows."""
    return name.removesuffix(VALUE_SUFFIX).removesuffix(":0").replace("\\", "/")


def dtype_name(dtype: np.dtype) -> str:
    """NumPy and HDF5 store bfloat16 as two raw bytes."""
    if dtype.kind in "SU":
        return "string"
    return "bfloat16" if dtype == np.dtype("V2") else dtype.name


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    if getattr(value.dtype, "name", "") in ("float32", "float16", "float64") and value.shape:
        return np.asarray(memoryview(value))  # `numpy()` would copy it.
    array = value.numpy() if hasattr(value, "numpy") else value
    return np.asarray(array, object if isinstance(array, bytes) else None)


def raw_bytes(array: np.ndarray) -> memoryview:
    """The bytes of an array in C order and little-endian, copied only where they differ."""
    little = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else array.dtype
    return np.ascontiguousarray(array, little).reshape(-1).view(np.uint8).data
