"""Null GPUs: TensorFlow's own GPU runtime, on a stand-in for NVIDIA's libraries.

The devices, placer, Grappler, allocator, NCCL manager and XLA compiler are real. Kernels do
nothing, so whatever a GPU computes is zero. Copies, and NCCL's sums and gathers, keep their values.

    python -m tests.gpu.null_gpus 4 program.py
"""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import importlib.metadata
import mmap
import os
import platform
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

MOST_GPUS = 8
_HERE = Path(__file__).parent
_ROOT = _HERE.parents[2]
_PACKAGES = Path(sysconfig.get_path("platlib"))
_NVCC = _PACKAGES / "nvidia/cuda_nvcc"
_FRAMEWORK = _PACKAGES / "tensorflow/libtensorflow_framework.so.2"
_HEADERS = _PACKAGES / "tensorflow/include/third_party/gpus/cuda/include"
_NVIDIA_SYMBOL = (
    r" (_*(?:cu[A-Z]|cuda[A-Z]|cublas|cudnn|nccl[A-Z]|nvml|cufft|cusolver|cusparse)\w*)"
)
_LIBRARIES = (
    "cudart.so.12 cublas.so.12 cublasLt.so.12 cudnn.so.9 cufft.so.11 cusolver.so.11 cusparse.so.12 "
    "nccl.so.2 nvidia-ml.so.1"
)


@functools.cache
def why_unavailable():
    """Returns the reason that null GPUs cannot be built here, or None."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "null GPUs need x86-64 Linux"
    if not (shutil.which("gcc") and shutil.which("nm")):
        return "null GPUs need gcc and nm"
    with _FRAMEWORK.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
        if code.find(b"NCCL_P2P_DISABLE") >= 0:  # A setting that only NCCL itself reads.
            return "null GPUs cannot replace the NCCL that is linked into this TensorFlow"
    return None


def environment(count):
    """Returns the environment variables that give a new process `count` null GPUs."""
    folder = _built()
    return {
        "NULL_GPUS": str(count),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join([str(_HERE / "site"), str(_ROOT)]),
        "TF_CUDNN_USE_AUTOTUNE": "0",
        "TF_JIT_CACHE_DIR": str(folder / "jit"),
        # Fresh memory for every tensor, so that kernels leave zeros and not what was there before.
        "TF_GPU_ALLOCATOR": "cuda_malloc",
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={_NVCC} --xla_gpu_autotune_level=0 "
        "--xla_gpu_enable_command_buffer= --xla_gpu_enable_triton_gemm=false",
    }


@dataclasses.dataclass
class Counts:
    """What the GPUs did. Each field is an array with a number for each of eight GPUs."""

    writes: np.ndarray  # Copies from the host.
    written_bytes: np.ndarray
    reads: np.ndarray  # Copies to the host.
    read_bytes: np.ndarray
    peer_copies: np.ndarray  # Copies from another GPU, outside NCCL.
    peer_bytes: np.ndarray
    syncs: np.ndarray
    launches: np.ndarray
    sums: np.ndarray  # NCCL's all-reduces.
    summed_bytes: np.ndarray
    int32_sums: np.ndarray
    gathers: np.ndarray
    allocations: np.ndarray
    bytes_held: np.ndarray
    peak_bytes: np.ndarray  # The most memory held, beyond what was held at the start.


@contextlib.contextmanager
def counted():
    """In a process on null GPUs, gives `Counts` of the block, which are filled in at its end."""
    table = ctypes.c_long * len(dataclasses.fields(Counts)) * MOST_GPUS
    live = np.ctypeslib.as_array(table.in_dll(ctypes.CDLL("libcuda.so.1"), "null_gpu_counts")).T
    now = Counts(*live)
    now.peak_bytes[:] = now.bytes_held
    before, change = live.copy(), np.zeros_like(live)
    yield Counts(*change)
    change[:] = live - before


@functools.cache
def _built():
    """Returns the folder of the libraries, which are compiled if the sources are new."""
    sources = b"".join(path.read_bytes() for path in sorted(_HERE.glob("*.[ch]")))
    key = hashlib.sha256(sources + importlib.metadata.version("tensorflow").encode()).hexdigest()
    folder = _ROOT / "build" / f"null-gpus-{key[:12]}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _compile(Path(scratch, "new")).rename(folder)
    return folder


def _compile(folder):
    folder.mkdir()
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", _FRAMEWORK], text=True)
    # Every call that the stand-in does not define succeeds and does nothing.
    names = sorted(set(re.findall(_NVIDIA_SYMBOL, symbols)))
    rest = folder / "rest.c"
    rest.write_text("".join(f"__attribute__((weak)) long {n}() {{ return 0; }}\n" for n in names))
    options = ["-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{_HEADERS}", "-o", folder / "libcuda.so.1"]
    subprocess.run(["gcc", *options, *_HERE.glob("*.c"), rest, "-lrt"], check=True)
    for name in _LIBRARIES.split():
        (folder / f"lib{name}").symlink_to("libcuda.so.1")
    return folder
