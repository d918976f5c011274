"""A pretrained BERT's files, settings and tokenizer. Importing this needs the `text` extra."""

import dataclasses
from pathlib import Path
from typing import Any

from distdispatch.recipes.text_corpora import read_json
from distdispatch.text import nearest_path

try:
    import huggingface_hub
    import tokenizers
    from huggingface_hub.utils import tqdm
except ModuleNotFoundError as error:
    raise ImportError(
        f"The text recipe needs {error.name}. Install the extra: distdispatch[text]."
    ) from None

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LONGEST = 128  # Word pieces. A longer text is cut.

_SMALL_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt"]
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"]
_REMEDY = "Give --encoder a BERT model, as a name on the Hugging Face Hub or a folder in its form."


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings in config.json that shape the encoder. The defaults are BERT's."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    pad_token_id: int = 0
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    layer_norm_eps: float = 1e-12


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """`weights` is a source for `load_into`. The tokenizer cuts at `longest`, and does not pad."""

    config: Config
    tokenizer: tokenizers.CompiledTokenizer
    longest: int
    weights: Path


def find(name: str) -> Pretrained:
    """Opens a folder, or else downloads the model of that name from the Hugging Face Hub.

    Args:
        name: A folder in the Hub's layout, or a model's name there.

    Raises:
        FileNotFoundError: The model, or one of its files, is missing.
        ValueError: It is not a BERT, or a file is malformed.
    """
    folder = _folder(name)
    config = _read_config(folder / "config.json")
    weights = next((folder / file for file in _WEIGHTS[:2] if (folder / file).is_file()), None)
    if weights is None:
        raise FileNotFoundError(
            f"{name} has no model.safetensors. A pickled pytorch_model.bin is never read: convert "
            "it with save_pretrained of the transformers package."
        )
    tokenizer = _read_tokenizer(folder)
    if tokenizer.padding:  # A BERT with another family's tokenizer keeps BERT's id in its config.
        config = dataclasses.replace(config, pad_token_id=tokenizer.padding.pad_id)
    tokenizer.padding = None
    longest = min(LONGEST, config.max_position_embeddings)
    tokenizer.truncation = tokenizers.Truncation(max_length=longest)
    compiled = tokenizer.compile()
    if compiled.get_vocab_size() > config.vocab_size:
        raise ValueError(
            f"The tokenizer of {name} has {compiled.get_vocab_size():,} word pieces, and the "
            f"model {config.vocab_size:,}. Take both from the same model."
        )
    return Pretrained(config, compiled, longest, weights)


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


def _folder(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists() or path.is_absolute() or name.startswith("."):
        raise FileNotFoundError(f"There is no folder {name!r}. {nearest_path(path) or _REMEDY}")
    try:
        cached = (huggingface_hub.try_to_load_from_cache(name, file) for file in _WEIGHTS[:2])
        bar = _HiddenBar if any(isinstance(found, str) for found in cached) else None
        patterns = _SMALL_FILES + _WEIGHTS
        folder = huggingface_hub.snapshot_download(name, allow_patterns=patterns, tqdm_class=bar)
        return Path(folder)
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{name!r} is not a folder, and could not be had from the Hugging Face Hub "
            f"({type(error).__name__}). Check the name and the connection, or download the model "
            "elsewhere and give its folder to --encoder."
        ) from None


def _read_config(path: Path) -> Config:
    settings = read_json(path, _REMEDY)
    known = {
        "model_type": ["bert"],
        "position_embedding_type": ["absolute"],
        "hidden_act": ["gelu", "relu", "silu", "swish"],
    }
    for key, values in known.items():
        if settings.get(key, values[0]) not in values:
            raise ValueError(
                f"{path} has {key} {settings[key]!r}, and the recipe builds only "
                f"{' or '.join(map(repr, values))}. {_REMEDY}"
            )
    taken: dict[str, Any] = {}
    for field in dataclasses.fields(Config):
        value = field.default if settings.get(field.name) is None else settings[field.name]
        if not isinstance(value, str if field.type is str else (int, float)):
            raise ValueError(f"{path} has no usable {field.name}. {_REMEDY}")
        taken[field.name] = value
    return Config(**taken)


def _read_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    whole, vocabulary, settings = (
        folder / name for name in ("tokenizer.json", "vocab.txt", "tokenizer_config.json")
    )
    if not whole.is_file() and not vocabulary.is_file():
        raise FileNotFoundError(f"{folder} has no tokenizer.json and no vocab.txt. {_REMEDY}")
    lowercase = not settings.is_file() or read_json(settings, _REMEDY).get("do_lower_case", True)
    try:
        if whole.is_file():
            return tokenizers.Tokenizer.from_file(str(whole))
        return _word_pieces(vocabulary, bool(lowercase))
    except Exception as error:  # The library raises no narrower type.
        raise ValueError(f"The tokenizer in {folder} cannot be read: {error}. {_REMEDY}") from None


def _word_pieces(vocabulary: Path, lowercase: bool) -> tokenizers.Tokenizer:
    """BERT's tokenizer, for a model that comes with its list of pieces alone."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    ids = tokenizer.compile().get_vocab()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        [{"ids": [ids["[CLS]"]]}, {"seq": "A"}, {"ids": [ids["[SEP]"]]}]
    )
    return tokenizer
