"""Recognises PyTorch's pickles without opening them, and says how to convert them."""

import re
import zipfile
from pathlib import Path

from distdispatch.weights.formats.base import UnreadableError

SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_PROTOCOL = re.compile(rb"\x80[\x02-\x05]")


def refuse(path: Path, start: bytes) -> None:
    """Raises if the file, which begins with `start`, is a pickle or a zip file around one."""
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            is_pickle = any(name.endswith("data.pkl") for name in archive.namelist())
    else:
        # safetensors starts with a length, which may be any bytes, and then a brace.
        is_pickle = bool(_PROTOCOL.match(start)) and start[4:9] != b"\0\0\0\0{"
    if is_pickle:
        raise UnreadableError(
            path,
            "it is a PyTorch pickle, which can run code and is never opened. If you trust it, "
            f"convert it where PyTorch is installed: state = torch.load({str(path)!r}, 'cpu', "
            "weights_only=True); safetensors.torch.save_file({k: v.contiguous().clone() for k, v "
            f"in state.items()}}, {str(path.with_suffix('.safetensors'))!r})",
        )
