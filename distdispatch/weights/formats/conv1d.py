"""Finds GPT-2's `Conv1D` modules: linear layers whose kernels are stored as (in, out)."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from distdispatch.weights.tensors import Tensor

# The models of transformers that have such modules. Others use these names for `Linear`.
_MODEL_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
KERNEL = re.compile(r"(.*[./])?(c_attn|q_attn|c_proj|c_fc)[./]weight")
_WIDENING = ("c_attn", "c_fc")


def kernels(tensors: Iterable[Tensor], config: Path) -> set[str]:
    """Returns the names of those kernels, by the model's config or else by their shapes."""
    found = {t: name for t in tensors if len(t.shape) == 2 and (name := KERNEL.fullmatch(t.name))}
    settings = json.loads(config.read_bytes()) if found and config.is_file() else {}
    if settings.get("model_type") in _MODEL_TYPES:
        return {tensor.name for tensor in found}
    # A layer with more outputs than inputs shows the order of the square one beside it.
    blocks = {n[1] for t, n in found.items() if n[2] in _WIDENING and t.shape[0] < t.shape[1]}
    return {tensor.name for tensor, name in found.items() if name[1] in blocks}
