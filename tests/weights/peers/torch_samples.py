"""Writes tests/samples/torch: weights of small PyTorch modules, and what PyTorch computes.

Run it from the project's folder, in an environment with torch, timm and transformers.
"""

from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

FOLDER = Path("tests/samples/torch")
ROWS, LINES, PLANES, CUBES = (2, 4), (2, 4, 5), (2, 4, 4, 4), (2, 4, 3, 3, 3)
STEPS = (2, 3, 4)


def cases():
    """Each module with its input's shape. Most are square, so that a wrong order still fits."""
    recurrent = {"batch_first": True}
    return {
        "linear": (nn.Linear(4, 4), ROWS),
        "conv1d": (nn.Conv1d(4, 4, 4), LINES),
        "conv2d": (nn.Conv2d(4, 4, (2, 3)), PLANES),
        "conv3d": (nn.Conv3d(4, 4, 2), CUBES),
        "grouped": (nn.Conv2d(4, 4, 2, groups=2), PLANES),
        "pointwise": (nn.Conv2d(4, 4, 1), PLANES),
        "transposed": (nn.ConvTranspose2d(4, 3, 2, stride=2), PLANES),
        "depthwise1d": (nn.Conv1d(4, 4, 3, groups=4), LINES),
        "depthwise2d": (nn.Conv2d(4, 8, 2, groups=4), PLANES),
        "embedding": (nn.Embedding(4, 4), ROWS),
        "batch_norm": (nn.BatchNorm2d(4), PLANES),
        "layer_norm": (nn.LayerNorm(4), ROWS),
        "group_norm": (nn.GroupNorm(2, 4), PLANES),
        "rms_norm": (nn.RMSNorm(4, eps=1e-6), ROWS),
        "prelu": (nn.PReLU(4), PLANES),
        "one_slope": (nn.PReLU(), ROWS),
        "attention": (nn.MultiheadAttention(4, 2, batch_first=True), STEPS),
        "cross_attention": (nn.MultiheadAttention(4, 2, kdim=3, vdim=3, batch_first=True), STEPS),
        "timm_attention": (timm.layers.Attention(4, 2, qkv_bias=True), STEPS),
        "simple_rnn": (nn.RNN(4, 4, **recurrent), STEPS),
        "lstm": (nn.LSTM(4, 2, bidirectional=True, **recurrent), STEPS),
        "gru": (nn.GRU(4, 4, **recurrent), STEPS),
    }


def small_modules():
    torch.manual_seed(0)
    weights, values = {}, {}
    for name, (module, shape) in cases().items():
        for key, tensor in module.eval().state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(0.5 if "running_var" in key else -1, 1)
            weights[f"{name}.{key}"] = tensor.clone()
        x = torch.randint(4, shape) if name == "embedding" else torch.randn(shape)
        if isinstance(module, nn.MultiheadAttention):
            y = module(x, x[..., : module.kdim], x[..., : module.kdim])
        else:
            y = module(x)
        pair = x, y[0] if isinstance(y, tuple) else y
        for role, array in zip("xy", pair, strict=True):
            channels_last = array if shape in (ROWS, STEPS) else array.movedim(1, -1)
            values[f"{name}.{role}"] = channels_last.contiguous()
    save_file(weights, FOLDER / "modules.safetensors", {"format": "pt"})
    save_file(values, FOLDER / "modules_values.safetensors")


def pretrained():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["The weights came from PyTorch.", "A shorter one."]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    hidden = transformers.AutoModel.from_pretrained(name).eval()(**tokens).last_hidden_state
    images = np.sin(np.arange(2 * 64 * 64 * 3) ** 1.1).reshape(2, 64, 64, 3).astype("f")
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    values = {
        "minilm.ids": tokens["input_ids"],
        "minilm.hidden": hidden,
        "resnet18.logits": resnet(torch.from_numpy(images).movedim(-1, 1)),
    }
    save_file(values, FOLDER / "pretrained_values.safetensors")


if __name__ == "__main__":
    with torch.no_grad():
        small_modules()
        pretrained()
