"""Writes small models and their adapters with transformers and PEFT, and what those compute.

Usage: python peft_samples.py FOLDER [distilgpt2], in an environment with torch, transformers and
peft. Each model's folder gets `base`, a folder for each adapter, and NAME.npz with the inputs, the
outputs and the weights after `merge_and_unload()`.
"""

import copy
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

IDS = torch.tensor([[1, 5, 2, 7, 3], [4, 4, 9, 6, 8]])
PATTERNS = {
    "rank_pattern": {"value": 1, "c_fc": 3},
    "alpha_pattern": {r"0\.[a-z.]*(query|c_proj)": 7},
}


def randomized(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.uniform_(-0.4, 0.4)
    return model.eval()


def write(folder, name, model, x, **settings):
    config = peft.LoraConfig(r=2, lora_alpha=5, **settings)
    adapted = randomized(peft.get_peft_model(copy.deepcopy(model), config))
    adapted.save_pretrained(folder / name, save_embedding_layers=name == "saved_embedding")
    merged = adapted.merge_and_unload()
    y = merged(x)
    weights = {key: value.numpy() for key, value in merged.state_dict().items()}
    np.savez(folder / name, x=x.numpy(), y=getattr(y, "logits", y).numpy(), **weights)


def bert(folder):
    config = transformers.BertConfig(
        vocab_size=10,
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=12,
        max_position_embeddings=5,
        num_labels=3,
    )
    model = randomized(transformers.BertForSequenceClassification(config))
    model.bert.save_pretrained(folder / "base")  # Without the head, and without "bert." in names.
    linear = ["query", "value", "dense"]
    for name, settings in {
        "plain": {},
        "patterns": {"target_modules": linear, "use_rslora": True, **PATTERNS},
        "embedding": {"target_modules": ["word_embeddings", "key"]},
        "saved_embedding": {"target_modules": ["word_embeddings"]},
        "biases": {"bias": "all"},
        "dora": {"use_dora": True},
    }.items():
        write(folder, name, model, IDS, task_type="SEQ_CLS", **settings)


def gpt2(folder):
    config = transformers.GPT2Config(
        vocab_size=10, n_embd=8, n_layer=2, n_head=2, n_positions=5, bos_token_id=0, eos_token_id=0
    )
    model = randomized(transformers.GPT2LMHeadModel(config))
    model.transformer.save_pretrained(folder / "base")
    write(folder, "plain", model, IDS, fan_in_fan_out=True)
    write(folder, "patterns", model, IDS, target_modules=["c_attn", "c_proj", "c_fc"], **PATTERNS)


def convolutions(folder):
    parts = OrderedDict(
        wide=nn.Conv2d(3, 4, (2, 3)),
        point=nn.Conv2d(4, 4, 1),
        flatten=nn.Flatten(),
        fc=nn.Linear(24, 2),
    )
    model = randomized(nn.Sequential(parts))
    (folder / "base").mkdir(parents=True)
    save_file(model.state_dict(), folder / "base" / "model.safetensors", {"format": "pt"})
    write(folder, "plain", model, torch.randn(2, 3, 3, 5), target_modules=["wide", "point", "fc"])


def distilgpt2(folder):
    name = "distilbert/distilgpt2"
    text = "The weights came from PyTorch, and"
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")["input_ids"]
    logits = transformers.AutoModelForCausalLM.from_pretrained(name).double().eval()(ids).logits
    np.savez(folder, x=ids.numpy(), y=logits.numpy())


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        for job in [distilgpt2] if sys.argv[2:] else [bert, gpt2, convolutions]:
            job(Path(sys.argv[1], job.__name__))
