"""What every format is read into: named tensors, and where each sat in a Keras model."""

import dataclasses
import json
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

if TYPE_CHECKING:
    import tensorflow as tf

# A checkpoint's values stay TensorFlow tensors, which saves a copy when they are written again.
Value: TypeAlias = "np.ndarray | tf.Tensor"

ATTRIBUTES = "/.ATTRIBUTES/"
VALUE_SUFFIX = f"{ATTRIBUTES}VARIABLE_VALUE"
NOTE_FORMAT = 2
# Deflate cannot shrink data further, so a header that claims more is false.
MAX_COMPRESSION_RATIO = 1100
# As Keras, PEFT and other libraries of PyTorch name the two factors.
_LORA_FACTOR = re.compile(r"(^|[./])lora_((kernel|embeddings)_[ab]|(embedding_)?[AB]|down|up)\b")


class Link(NamedTuple):
    """One layer on the way from a model to a variable."""

    name: str | None
    kind: str | None = None  # The class, in snake case.
    key: str | None = None  # Where Keras 3 stores it in its parent, such as "layers/dense_1".
    pinned: bool = False  # A rename or prefix gave this name, so it never counts as automatic.

    @property
    def label(self) -> str:
        return self.name or (self.key or "").rpartition("/")[2]

    @classmethod
    def folder(cls, name: str) -> "Link":
        """Returns the link for a prefix, or for an entry of a run that has several."""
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
    lora_scale: float | None = None  # Its layer's alpha over rank, where the file records that.
    order: int | None = None  # Its rank among the model's weights, where the file records that.

    @property
    def parts(self) -> list[str]:
        return [*(link.label for link in self.chain), self.variable or str(self.position)]

    @classmethod
    def from_name(cls, name: str, pinned: bool = False) -> "Place":
        *layers, last = re.sub(r"/vars(?=/\d+$)", "", name).split("/")
        chain = tuple(Link(layer, pinned=pinned) for layer in layers)
        return cls(chain, None, int(last)) if last.isdecimal() else cls(chain, last)

    def to_note(self) -> str:
        """Returns what `merge` writes beside a tensor."""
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
        return place if version in (1, NOTE_FORMAT) else None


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

    @property
    def is_lora_factor(self) -> bool:
        return bool(_LORA_FACTOR.search(self.route or self.layer_name or self.name))


Reader: TypeAlias = Callable[[], Value]
# What a writer takes: a tensor's metadata, and a function that reads its value.
LazyTensor: TypeAlias = tuple[Tensor, Reader]


def plain_name(name: str) -> str:
    """Drops TensorFlow's suffixes, and undoes the backslashes of files saved on Windows."""
    return name.removesuffix(VALUE_SUFFIX).removesuffix(":0").replace("\\", "/")


def dtype_name(dtype: np.dtype) -> str:
    """NumPy and HDF5 store bfloat16 as two raw bytes."""
    if dtype.kind in "SU":
        return "string"
    return "bfloat16" if dtype == np.dtype("V2") else dtype.name


def is_inexact(dtype: str) -> bool:
    """Whether a dtype holds floats or complex numbers."""
    try:
        return dtype not in ("string", "object") and bool(ml_dtypes.finfo(dtype))
    except ValueError:
        return False


def in_native_form(array: np.ndarray) -> np.ndarray:
    """Returns raw pairs of bytes as bfloat16, and any other array in the native byte order."""
    if array.dtype == np.dtype("V2"):
        return array.view("bfloat16")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_array(value: Value) -> np.ndarray:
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
