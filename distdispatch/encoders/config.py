"""The settings that shape an encoder, from a config.json of any family that we build."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from distdispatch.text import decoded, listing, nearest_path

REMEDY = (
    "An encoder is a BERT, DistilBERT, RoBERTa or XLM-RoBERTa: its name on the Hugging Face Hub, "
    "or a folder in that form."
)
_Size = Annotated[int, msgspec.Meta(ge=1, le=10**7)]
_Share = Annotated[float, msgspec.Meta(ge=0, lt=1)]

# The values that we implement. The first stands for a key that is absent.
_SUPPORTED: dict[str, list[object]] = {
    "model_type": ["bert", "distilbert", "roberta", "xlm-roberta"],
    "position_embedding_type": ["absolute"],
    "hidden_act": ["gelu", "relu", "silu", "swish"],
    "activation": ["gelu", "relu"],
    "is_decoder": [False],
    "add_cross_attention": [False],
    "pruned_heads": [{}],
    "auto_map": [{}],
    "quantization_config": [{}],
}
_DISTILBERT_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}


class Config(msgspec.Struct, frozen=True):
    """The names and the defaults are BERT's. DistilBERT has no token types."""

    vocab_size: _Size
    hidden_size: _Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=1000)]
    num_attention_heads: _Size
    intermediate_size: _Size
    model_type: Literal["bert", "distilbert", "roberta", "xlm-roberta"] = "bert"
    max_position_embeddings: _Size = 512
    type_vocab_size: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 2
    pad_token_id: Annotated[int, msgspec.Meta(ge=0)] = 0
    hidden_act: Literal["gelu", "relu", "silu", "swish"] = "gelu"
    hidden_dropout_prob: _Share = 0.1
    attention_probs_dropout_prob: _Share = 0.1
    layer_norm_eps: float = 1e-12

    @property
    def first_position(self) -> int:
        """RoBERTa counts positions on from the padding's id."""
        return self.pad_token_id + 1 if self.model_type.endswith("roberta") else 0

    @property
    def most_tokens(self) -> int:
        return self.max_position_embeddings - self.first_position

    @property
    def has_segments(self) -> bool:
        """Whether it tells the second text of a pair from the first by an id."""
        return self.type_vocab_size > 1

    @property
    def block_weights(self) -> int:
        """About how many weights it has besides its embeddings."""
        width = self.hidden_size
        return self.num_hidden_layers * (4 * width**2 + 2 * width * self.intermediate_size)


def read(path: Path) -> Config:
    """Raises a ValueError that names any setting that is missing or not implemented."""
    settings = read_settings(path)
    require_supported(path, settings, _SUPPORTED)
    if settings.get("model_type") == "distilbert":
        settings = {_DISTILBERT_KEYS.get(key, key): value for key, value in settings.items()}
        settings["type_vocab_size"] = 0
    if str(settings.get("model_type")).endswith("roberta"):
        settings.setdefault("pad_token_id", 1)
    try:
        return msgspec.convert(settings, Config)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path} cannot be used: {error}. {REMEDY}") from None


def read_settings(path: Path, remedy: str = REMEDY) -> dict[str, Any]:
    """Returns the object in a JSON file, without its nulls."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. {remedy} {nearest_path(path)}".strip())
    try:
        content = json.loads(decoded(path.read_bytes()))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"Line {error.lineno} of {path} is not JSON: {error.msg}. {remedy}"
        ) from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object. {remedy}")
    return {key: value for key, value in content.items() if value is not None}


def require_supported(
    path: Path, settings: dict[str, Any], supported: dict[str, list[object]]
) -> None:
    for key, values in supported.items():
        if settings.get(key, values[0]) not in values:
            known = f", only {listing(values)}" if len(values) > 1 else ""
            raise ValueError(
                f"{path} has {key} {settings[key]!r:.80}, which is not implemented{known}. {REMEDY}"
            )
