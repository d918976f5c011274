"""Folders in the form that transformers and PEFT write, from NumPy arrays."""

import json

import numpy as np
from safetensors.numpy import save_file

_RNG = np.random.default_rng(0)


def random(*shape):
    return _RNG.normal(size=shape).astype("f")


def factors(outputs, inputs, rank=2):
    return random(rank, inputs), random(outputs, rank)


def model(folder, tensors, **config):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def adapter(folder, modules, whole=None, **config):
    """`modules` has A and B by module. With the default config, rank 2 has a scale of 2."""
    folder.mkdir()
    tensors = dict(whole or {})
    for module, (a, b) in modules.items():
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    stored = {f"base_model.model.{name}": array for name, array in tensors.items()}
    save_file(stored, folder / "adapter_model.safetensors", {"format": "pt"})
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, **config}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
