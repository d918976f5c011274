"""BERT and its kin from Keras's own layers, so that a saved model opens without this package."""

import re

import keras
from keras import layers, ops

from distdispatch.encoders.config import Config
from distdispatch.encoders.pretrained import Pretrained
from distdispatch.text import listing
from distdispatch.weights.loading.load import load_into
from distdispatch.weights.source import Source

# Hugging Face's names, once layout="torch" has turned their dots into slashes, and ours.
_RENAMES = {
    r"^(bert|distilbert|roberta)/": "",
    r"^embeddings/LayerNorm": "embedding_norm",
    r"^embeddings/": "",
    r"^(encoder|transformer)/layer/(\d+)/": r"block\2:",
    r":attention/self": "_attention",
    r":attention/(output/dense|out_lin)": "_attention/attention_output",
    r":attention/q_lin": "_attention/query",
    r":attention/k_lin": "_attention/key",
    r":attention/v_lin": "_attention/value",
    r":(attention/output/LayerNorm|sa_layer_norm)": "_attention_norm",
    r":(intermediate/dense|ffn/lin1)": "_expand",
    r":(output/dense|ffn/lin2)": "_project",
    r":(output/LayerNorm|output_layer_norm)": "_norm",
    r"/gamma$": "/weight",
    r"/beta$": "/bias",
}


def load(pretrained: Pretrained, *, takes_segments: bool = False) -> keras.Model:
    """Returns the encoder with its pretrained weights.

    Raises:
        ValueError: The weights do not fit the settings.
    """
    encoder = build(pretrained.config, takes_segments=takes_segments)
    report = load_into(encoder, Source(pretrained.weights, layout="torch", rename=_renamed))
    if report.untouched:
        raise ValueError(
            f"{pretrained.weights} has no weights for {listing(report.untouched)}. Take it and "
            "config.json from the same model."
        )
    return encoder


def build(config: Config, *, takes_segments: bool = False) -> keras.Model:
    """Returns a model from padded token ids, of any length, to a vector for each token.

    Args:
        config: Its shape.
        takes_segments: Whether it has a second input, with 1 for a pair's second text.
    """
    ids = keras.Input((None,), dtype="int32", name="ids")
    segments = keras.Input((None,), dtype="int32", name="segments") if takes_segments else None
    tables = {
        "word_embeddings": (config.vocab_size, ids),
        "position_embeddings": (config.max_position_embeddings, _positions(ids, config)),
        "token_type_embeddings": (
            config.type_vocab_size,
            ops.zeros_like(ids) if segments is None else segments,
        ),
    }
    hidden = layers.add(
        [
            layers.Embedding(size, config.hidden_size, name=name)(indices)
            for name, (size, indices) in tables.items()
            if size
        ]
    )
    hidden = layers.LayerNormalization(epsilon=config.layer_norm_eps, name="embedding_norm")(hidden)
    hidden = layers.Dropout(config.hidden_dropout_prob)(hidden)
    visible = ops.expand_dims(ops.not_equal(ids, config.pad_token_id), 1)
    for index in range(config.num_hidden_layers):
        hidden = _block(hidden, visible, config, f"block{index}")
    return keras.Model(ids if segments is None else [ids, segments], hidden, name="encoder")


def mean_over_tokens(
    hidden: keras.KerasTensor, ids: keras.KerasTensor, config: Config
) -> keras.KerasTensor:
    return layers.GlobalAveragePooling1D()(hidden, mask=ops.not_equal(ids, config.pad_token_id))


def freeze_words(encoder: keras.Model) -> None:
    """The word vectors are up to two thirds of the weights, and a corpus holds few of the words."""
    encoder.get_layer("word_embeddings").trainable = False


def enable_lora(encoder: keras.Model, rank: int) -> None:
    """Freezes the encoder, and gives each of its dense layers an adapter."""
    for layer in encoder.layers:
        parts = [layer] if isinstance(layer, layers.Dense) else []
        if isinstance(layer, layers.MultiHeadAttention):
            parts = [layer.query_dense, layer.key_dense, layer.value_dense, layer.output_dense]
        layer.trainable = bool(parts)
        for part in parts:
            part.enable_lora(rank)


def _block(
    hidden: keras.KerasTensor, visible: keras.KerasTensor, config: Config, name: str
) -> keras.KerasTensor:
    def added(
        old: keras.KerasTensor, new: keras.KerasTensor, name: str, drops: bool = True
    ) -> keras.KerasTensor:
        total = old + (layers.Dropout(config.hidden_dropout_prob)(new) if drops else new)
        return layers.LayerNormalization(epsilon=config.layer_norm_eps, name=name)(total)

    attention = layers.MultiHeadAttention(
        config.num_attention_heads,
        config.hidden_size // config.num_attention_heads,
        dropout=config.attention_probs_dropout_prob,
        name=f"{name}_attention",
    )
    attended = attention(hidden, hidden, attention_mask=visible)
    hidden = added(hidden, attended, f"{name}_attention_norm", config.model_type != "distilbert")
    wide = layers.Dense(config.intermediate_size, config.hidden_act, name=f"{name}_expand")(hidden)
    projected = layers.Dense(config.hidden_size, name=f"{name}_project")(wide)
    return added(hidden, projected, f"{name}_norm")


def _positions(ids: keras.KerasTensor, config: Config) -> keras.KerasTensor:
    if not config.first_position:
        return ops.cumsum(ops.ones_like(ids), axis=1) - 1
    is_token = ops.cast(ops.not_equal(ids, config.pad_token_id), "int32")
    return ops.cumsum(is_token, axis=1) * is_token + config.pad_token_id


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
