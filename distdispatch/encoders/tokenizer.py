"""An encoder's tokenizer, set up as its tokenizer_config.json says."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from distdispatch import extras
from distdispatch.encoders.config import REMEDY, Config, read_settings, require_supported

with extras.importing_from("text"):
    import tokenizers

Text: TypeAlias = str | tuple[str, str]

_WORD_PIECE_CLASSES = ["BertTokenizer", "DistilBertTokenizer"]
_CLASSES = [*_WORD_PIECE_CLASSES, "RobertaTokenizer", "XLMRobertaTokenizer", "PreTrainedTokenizer"]
_SUPPORTED: dict[str, list[object]] = {
    "tokenizer_class": [*_CLASSES, "TokenizersBackend"],
    "do_basic_tokenize": [True],
    "never_split": [[]],
    "split_special_tokens": [False],
    "truncation_side": ["right", "left"],
    "auto_map": [{}],
}
_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_BERT_TOKENS = {
    f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")
}
# It shows differences in case, accents, Chinese characters and spaces.
_PROBE = "Café  ÜBER 東京, naïve's 12."


class Tokenizer:
    """Cuts texts at `longest` tokens.

    Args:
        definition: It has the side to cut from, and the padding's id.
        longest: The most tokens in a row, the special ones included.
    """

    def __init__(self, definition: tokenizers.Tokenizer, longest: int) -> None:
        side = definition.truncation.direction if definition.truncation else "right"
        definition.truncation = tokenizers.Truncation(max_length=longest, direction=side)
        self.longest, self._definition, self._compiled = longest, definition, definition.compile()
        self.pad_id = definition.padding.pad_id if definition.padding else 0

    @classmethod
    def from_json(cls, text: str, longest: int) -> "Tokenizer":
        return cls(tokenizers.Tokenizer.from_str(text), longest)

    def to_json(self) -> str:
        """Returns a tokenizer.json that cuts as this one does, and pads a batch to its longest."""
        return self._definition.to_str()

    @property
    def size(self) -> int:
        return self._compiled.get_vocab_size()

    def encode(self, texts: Sequence[Text]) -> list[tokenizers.Encoding]:
        return self._compiled.encode_batch(texts, padding=None)

    def is_cut(self, text: Text) -> bool:
        return len(self._compiled.encode(text, padding=None, truncation=None)) > self.longest

    def pieces(self, words: Sequence[str]) -> list[list[int]]:
        """Returns each word's ids, as after a space. One that has none, stands as a full stop."""
        spaced = [f" {word}" for word in (*words, ".")]
        *found, stop = self._compiled.encode_batch(
            spaced, add_special_tokens=False, padding=None, truncation=None
        )
        return [encoding.ids or stop.ids for encoding in found]

    def frame(self) -> tuple[list[int], list[int]]:
        """Returns the special ids before a text, and those after it."""
        ids = self.encode([""])[0].ids
        return ids[:1], ids[1:]

    def is_like(self, other: "Tokenizer") -> bool:
        """Compares what they do, since two versions of the library write other JSON."""
        ours, theirs = (
            (one._compiled.get_vocab(), one._compiled.encode(_PROBE, truncation=None).ids)  # noqa: SLF001
            for one in (self, other)
        )
        return ours == theirs


def read(folder: Path, config: Config, longest: int) -> Tokenizer:
    """Reads tokenizer.json, or else BERT's vocab.txt.

    Raises:
        FileNotFoundError: The folder has neither.
        ValueError: A file is malformed, or asks for what is not implemented.
    """
    settings, path = _settings(folder), folder / "tokenizer.json"
    if not path.is_file() and not (folder / "vocab.txt").is_file():
        raise FileNotFoundError(
            f"{folder} has no tokenizer.json and no vocab.txt. save_pretrained of the transformers "
            "package writes the first."
        )
    saved = read_settings(path) if path.is_file() else None
    if saved and "add_prefix_space" in settings:
        _set_prefix_space(folder, saved, settings["add_prefix_space"])
    try:
        if saved is None:
            definition = _word_pieces(folder / "vocab.txt", settings)
        else:
            definition = tokenizers.Tokenizer.from_str(json.dumps(saved))
        _follow(definition, settings, config)
        stated = settings.get("model_max_length", longest)
        return Tokenizer(definition, int(min(longest, stated, config.most_tokens)))
    except Exception as error:  # The library raises no narrower type.
        raise ValueError(f"The tokenizer in {folder} cannot be read: {error}. {REMEDY}") from None


def _settings(folder: Path) -> dict[str, Any]:
    settings = {}
    if named := read_settings(folder / "config.json").get("tokenizer_class"):
        settings["tokenizer_class"] = named
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        settings |= read_settings(folder / name) if (folder / name).is_file() else {}
    if (folder / "added_tokens.json").is_file():
        added = read_settings(folder / "added_tokens.json")
        settings.setdefault("added_tokens_decoder", {i: {"content": t} for t, i in added.items()})
    if "tokenizer_class" in settings:
        settings["tokenizer_class"] = str(settings["tokenizer_class"]).removesuffix("Fast")
    require_supported(folder / "tokenizer_config.json", settings, _SUPPORTED)
    return settings


def _set_prefix_space(folder: Path, saved: dict[str, Any], wanted: bool) -> None:
    splitter = saved.get("pre_tokenizer", {})
    if splitter.get("type") == "ByteLevel":
        splitter["add_prefix_space"] = wanted
    elif not wanted and saved.get("model", {}).get("type") not in ("BPE", "WordPiece"):
        settings = {"add_prefix_space": wanted}
        require_supported(folder / "tokenizer_config.json", settings, {"add_prefix_space": [True]})


def _follow(definition: tokenizers.Tokenizer, settings: dict[str, Any], config: Config) -> None:
    """tokenizer_config.json wins over tokenizer.json, as it does in transformers."""
    normalizer = definition.normalizer
    is_berts = settings.get("tokenizer_class", _CLASSES[0]) in _WORD_PIECE_CLASSES
    if is_berts and isinstance(normalizer, tokenizers.normalizers.BertNormalizer):
        for key in _NORMALIZER_KEYS.keys() & settings.keys():
            setattr(normalizer, _NORMALIZER_KEYS[key], settings[key])
    # A BERT with another family's tokenizer keeps BERT's id in its config.
    pad_id = definition.padding.pad_id if definition.padding else config.pad_token_id
    compiled = definition.compile()
    named = compiled.token_to_id(_content(settings.get("pad_token", "")))
    pad_id = pad_id if named is None else named
    definition.padding = tokenizers.Padding(
        pad_id=pad_id, pad_token=compiled.id_to_token(pad_id) or ""
    )
    side = settings.get("truncation_side", "right")
    definition.truncation = tokenizers.Truncation(max_length=config.most_tokens, direction=side)


def _word_pieces(vocabulary: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """BERT's tokenizer, for a model that comes with its list of pieces alone."""
    special = {key: _content(settings.get(key, usual)) for key, usual in _BERT_TOKENS.items()}
    model = tokenizers.models.WordPiece(vocabulary, unk_token=special["unk_token"])
    definition = tokenizers.Tokenizer(model)
    definition.normalizer = tokenizers.normalizers.BertNormalizer()
    definition.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    ids = definition.compile().get_vocab()
    definition.add_special_tokens([token for token in special.values() if token in ids])
    added = settings.get("added_tokens_decoder", {})
    for token in (dict(added[number]) for number in sorted(added, key=int)):
        definition.add_tokens([tokenizers.AddedToken(token.pop("content"), **token)])
    opening, closing = ({"ids": [ids[special[key]]]} for key in ("cls_token", "sep_token"))
    single: list[dict[str, Any]] = [opening, {"seq": "A"}, closing]
    second: list[dict[str, Any]] = [{"seq": "B", "type_id": 1}, {**closing, "type_id": 1}]
    definition.post_processor = tokenizers.processors.TemplateProcessing(single, single + second)
    return definition


def _content(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]
