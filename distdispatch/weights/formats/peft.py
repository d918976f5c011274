"""PEFT's adapters: their config, and their tensors under the names that the base model has."""

import dataclasses
import json
import math
import os
import re
from pathlib import Path
from typing import Any

from distdispatch.weights.formats.base import UnreadableError, WeightFile, as_unreadable
from distdispatch.weights.tensors import Value

CONFIG = "adapter_config.json"
FACTOR = re.compile(r"(?P<module>.+)[./]lora_(?P<kind>embedding_)?(?P<side>[AB])([./]weight)?")
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save)\.")
# With any of these settings, an adapter is more than two factors for each kernel.
_VARIANTS = re.compile(
    r"use_(?!rslora$).*|(?!eva_|runtime_|megatron_|loftq_|corda_|astra_|lora_ga_).*_config"
    r"|lora_bias|layer_replication|target_parameters|trainable_token_indices|alora_.*"
)
# The others, such as PiSSA, subtract from the base's kernels when they start.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")


class AdapterFile(WeightFile):
    """A view of an open adapter, without the names that PEFT wraps around the base's.

    Attributes:
        fan_in_fan_out: Whether the config says that the adapted kernels are (in, out).
    """

    format = "PEFT adapter"

    def __init__(self, file: WeightFile) -> None:
        super().__init__(file.path)
        self.files, self.is_from_torch = file.files, True
        self._file = file
        # With bias="all", PEFT also saves the biases of the heads that it has replaced.
        kept = [name for name in file if ".original_module." not in name]
        self._stored = {_WRAPPERS.sub("", name): name for name in kept}
        for name, stored in self._stored.items():
            self._add(dataclasses.replace(file.tensors[stored], name=name, aliases=(stored,)))
        self._config = file.path.with_name(CONFIG)
        self._settings = _read_config(self._config) if self._config.is_file() else {}
        self.fan_in_fan_out = bool(self._settings.get("fan_in_fan_out"))
        for name in self:
            if re.search(r"(^|\.)lora_", name) and not FACTOR.fullmatch(name):
                raise _refusal(self.path, f"it holds {name!r}")

    def lora_scale(self, name: str) -> float | None:
        factor = FACTOR.fullmatch(name)
        if not (factor and self._settings):
            return None
        with as_unreadable(self._config):
            rank = self.tensors[name].shape[factor["side"] == "B"]
            # A key is a regular expression for the end of a module's name. The first one counts.
            alphas = [
                alpha
                for key, alpha in (self._settings.get("alpha_pattern") or {}).items()
                if re.fullmatch(rf"(.*\.)?({key})", factor["module"])
            ]
        alpha = alphas[0] if alphas else self._settings.get("lora_alpha")
        if not isinstance(alpha, (int, float)) or not math.isfinite(alpha):
            raise UnreadableError(
                self._config, f"its lora_alpha is {alpha!r}. Give the Source a lora_scale"
            )
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def _read(self, name: str) -> Value:
        return self._file.read(self._stored[name])


def is_folder(path: str | os.PathLike[str]) -> bool:
    """Whether a path is that of an adapter's folder, or of a file in one."""
    path = Path(path).expanduser()
    return ((path if path.is_dir() else path.parent) / CONFIG).is_file()


def is_adapter(file: WeightFile, lora_scale: float | None) -> bool:
    """Whether a file is an adapter. Without a config, it needs the user's `lora_scale`."""
    has_factors = any(map(FACTOR.fullmatch, file))
    if is_folder(file.path):
        return has_factors or file.path.stem == "adapter_model"
    return has_factors and lora_scale is not None


def _read_config(path: Path) -> dict[str, Any]:
    with as_unreadable(path):
        settings = {"peft_type": None, **json.loads(path.read_bytes())}
    if settings["peft_type"] != "LORA":
        raise _refusal(path, f"its peft_type is {settings['peft_type']!r}")
    if settings.get("use_dora"):
        raise _refusal(path, "it is DoRA (use_dora)")
    if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise _refusal(path, f"its init_lora_weights is {start!r}")
    for key, value in settings.items():
        if value and _VARIANTS.fullmatch(key):
            raise _refusal(path, f"it sets {key}")
    return settings


def _refusal(path: Path, reason: str) -> UnreadableError:
    return UnreadableError(
        path,
        f"{reason}, and only plain LoRA is folded. Where PEFT is installed, call the model's "
        "merge_and_unload() and save_pretrained(), and use that folder",
    )
