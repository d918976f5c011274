"""Finds a pretrained encoder's files, in a folder or on the Hugging Face Hub."""

import dataclasses
from pathlib import Path
from typing import Any

import msgspec

from distdispatch import extras
from distdispatch.encoders import config as configs
from distdispatch.encoders import tokenizer as tokenizers
from distdispatch.encoders.config import REMEDY, Config
from distdispatch.encoders.tokenizer import Tokenizer
from distdispatch.text import nearest_path

with extras.importing_from("text"):
    import huggingface_hub
    from huggingface_hub.utils import tqdm

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

_SMALL_FILES = [
    *("config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.txt"),
]
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"]


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """`weights` is a source for `load_into`."""

    config: Config
    tokenizer: Tokenizer
    weights: Path


def find(name: str, longest: int = 128) -> Pretrained:
    """Opens a folder, or else downloads the model of that name from the Hugging Face Hub.

    Args:
        name: A folder in the Hub's layout, or a model's name there.
        longest: The most tokens in a text, if the encoder takes so many.

    Raises:
        FileNotFoundError: The model, or one of its files, is missing.
        ValueError: It is of a kind that is not implemented, or a file is malformed.
    """
    folder = _folder(name, _SMALL_FILES)  # So that a refusal does not wait for the weights.
    config = configs.read(folder / "config.json")
    tokenizer = tokenizers.read(folder, config, longest)
    if tokenizer.size > config.vocab_size:
        raise ValueError(
            f"The tokenizer of {name} has {tokenizer.size:,} word pieces, and the model "
            f"{config.vocab_size:,}. Take both from the same model."
        )
    folder = _folder(name, _WEIGHTS)
    weights = next((folder / file for file in _WEIGHTS[:2] if (folder / file).is_file()), None)
    if weights is None:
        raise FileNotFoundError(
            f"{name} has no model.safetensors, or its download failed. A pickled pytorch_model.bin "
            "is never read: convert it with save_pretrained of the transformers package."
        )
    config = msgspec.structs.replace(config, pad_token_id=tokenizer.pad_id)
    return Pretrained(config, tokenizer, weights)


def local_folder(name: str) -> Path | None:
    """Returns the folder that `find` would open, if that needs no download."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    try:
        cached = [huggingface_hub.try_to_load_from_cache(name, file) for file in _WEIGHTS[:2]]
    except ValueError:  # No model on the Hub can have such a name.
        return None
    return next((Path(found).parent for found in cached if isinstance(found, str)), None)


class _HiddenBar(tqdm):
    """The Hub's client shows its progress bars even when it has nothing to download."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings | {"disable": True})


def _folder(name: str, files: list[str]) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists() or path.is_absolute() or name.startswith("."):
        raise FileNotFoundError(f"There is no folder {name!r}. {nearest_path(path) or REMEDY}")
    bar = None if files is _WEIGHTS and local_folder(name) is None else _HiddenBar
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files, tqdm_class=bar))
    except Exception as error:  # Each HTTP library and proxy has errors of its own.
        if cached := local_folder(name):
            return cached
        raise FileNotFoundError(
            f"{name!r} is not a folder, and could not be had from the Hugging Face Hub "
            f"({type(error).__name__}). Check the name, the connection and any proxy, or download "
            "the model elsewhere and give its folder as the encoder."
        ) from None
