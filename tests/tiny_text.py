"""A tiny random BERT in Hugging Face's form, and small corpora that it can learn."""

import json

import numpy as np
from safetensors.numpy import save_file

DOMAINS = {"bank": ["pay", "save"], "trip": ["fly", "book"]}
WORDS = {"the": "DET", "cat": "NOUN", "cats": "NOUN", "runs": "VERB", "fast": "ADV"}
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "run", "##s", "fast"]
PIECES += ["pay", "save", "fly", "book"]
CONFIG = {
    "model_type": "bert",
    "vocab_size": len(PIECES),
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 20,
}


def weights():
    rng, found = np.random.default_rng(0), {}
    tables = {"word": len(PIECES), "position": 20, "token_type": 2}
    for name, rows in tables.items():
        scale = 1 if name == "word" else 0.2
        found[f"embeddings.{name}_embeddings.weight"] = rng.normal(0, scale, (rows, 16))
    shapes = {f"attention.self.{name}": (16, 16) for name in ("query", "key", "value")}
    shapes |= {"attention.output.dense": (16, 16), "intermediate.dense": (24, 16)}
    shapes |= {"output.dense": (16, 24), "attention.output.LayerNorm": 16, "output.LayerNorm": 16}
    shapes = {f"encoder.layer.0.{name}": shape for name, shape in shapes.items()}
    for name, shape in (shapes | {"embeddings.LayerNorm": 16, "pooler.dense": (16, 16)}).items():
        found[f"{name}.weight"] = rng.normal("LayerNorm" in name, 0.2, shape)
        found[f"{name}.bias"] = rng.normal(0, 0.2, len(found[f"{name}.weight"]))
    return {name: array.astype("f") for name, array in found.items()}


def write_encoder(folder, rename=str):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "vocab.txt").write_text("\n".join(PIECES))
    save_file({rename(name): a for name, a in weights().items()}, folder / "model.safetensors")
    return folder


def conllu(sentences):
    return "".join(
        "# text\n"
        + "".join(f"{i}\t{w}\t_\t{WORDS[w]}\t_\t_\t0\t_\t_\t_\n" for i, w in enumerate(words, 1))
        + "\n"
        for words in sentences
    )


def write_corpora(folder):
    folder.mkdir()
    rng = np.random.default_rng(0)

    def words(most):
        return rng.choice(list(WORDS), rng.integers(1, most)).tolist()

    intents = [intent for some in DOMAINS.values() for intent in some]
    splits = {
        split: [[" ".join([*words(8), i, i]), i] for i in intents * count]
        for split, count in {"train": 16, "val": 3, "test": 5}.items()
    }
    (folder / "data_small.json").write_text(json.dumps(splits, indent=1))
    (folder / "domains.json").write_text(json.dumps(DOMAINS))
    (folder / "tiny.conllu").write_text(conllu(words(16) for _ in range(50)))
    return folder
