"""BERT from Keras's own layers, so that a saved model opens without this package."""

import re

import keras
from keras import layers, ops

import distdispatch as dd
from distdispatch.recipes.text_pretrained import Config, Pretrained
from distdispatch.text import listing

# Hugging Face's names, once layout="torch" has turned their dots into slashes, and ours.
_RENAMES = {
    r"^bert/": "",
    r"^embeddings/LayerNorm": "embedding_norm",
    r"^embeddings/": "",
    r"^encoder/layer/(\d+)/attention/self": r"block\1_attention",
    r"^encoder/layer/(\d+)/attention/output/dense": r"block\1_attention/attention_output",
    r"^encoder/layer/(\d+)/attention/output/LayerNorm": r"block\1_attention_norm",
    r"^encoder/layer/(\d+)/intermediate/dense": r"block\1_expand",
    r"^encoder/layer/(\d+)/output/dense": r"block\1_project",
    r"^encoder/layer/(\d+)/output/LayerNorm": r"block\1_norm",
    r"/gamma$": "/weight",
    r"/beta$": "/bias",
}


def load(pretrained: Pretrained) -> keras.Model:
    """Returns the encoder with its pretrained weights.

    Raises:
        ValueError: The weights do not fit the settings.
    """
    encoder = build(pretrained.config)
    report = dd.load_into(encoder, dd.Source(pretrained.weights, layout="torch", rename=_renamed))
    if report.untouched:
        raise ValueError(
            f"{pretrained.weights} has no weights for {listing(report.untouched)}. Take it and "
            "config.json from the same BERT model."
        )
    return encoder


def build(config: Config) -> keras.Model:
    """Returns a model from padded word-piece ids, of any length, to a vector for each piece."""
    ids = keras.Input((None,), dtype="int32", name="ids")
    tables = {
        "word_embeddings": (config.vocab_size, ids),
        "position_embeddings": (config.max_position_embeddings, _positions(ids)),
        "token_type_embeddings": (config.type_vocab_size, ops.zeros_like(ids)),
    }
    hidden = layers.add(
        [
            layers.Embedding(size, config.hidden_size, name=name)(indices)
            for name, (size, indices) in tables.items()
        ]
    )
    hidden = layers.LayerNormalization(epsilon=config.layer_norm_eps, name="embedding_norm")(hidden)
    hidden = layers.Dropout(config.hidden_dropout_prob)(hidden)
    visible = ops.expand_dims(ops.not_equal(ids, config.pad_token_id), 1)
    for index in range(config.num_hidden_layers):
        hidden = _block(hidden, visible, config, f"block{index}")
    return keras.Model(ids, hidden, name="encoder")


def _block(
    hidden: keras.KerasTensor, visible: keras.KerasTensor, config: Config, name: str
) -> keras.KerasTensor:
    def added(old: keras.KerasTensor, new: keras.KerasTensor, name: str) -> keras.KerasTensor:
        total = old + layers.Dropout(config.hidden_dropout_prob)(new)
        return layers.LayerNormalization(epsilon=config.layer_norm_eps, name=name)(total)

    attention = layers.MultiHeadAttention(
        config.num_attention_heads,
        config.hidden_size // config.num_attention_heads,
        dropout=config.attention_probs_dropout_prob,
        name=f"{name}_attention",
    )
    attended = attention(hidden, hidden, attention_mask=visible)
    hidden = added(hidden, attended, f"{name}_attention_norm")
    wide = layers.Dense(config.intermediate_size, config.hidden_act, name=f"{name}_expand")(hidden)
    projected = layers.Dense(config.hidden_size, name=f"{name}_project")(wide)
    return added(hidden, projected, f"{name}_norm")


def _positions(ids: keras.KerasTensor) -> keras.KerasTensor:
    return ops.cumsum(ops.ones_like(ids), axis=1) - 1


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
