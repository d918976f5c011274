"""Published models in plain Keras, with PyTorch's names for their layers."""

from pathlib import Path

import keras
import pytest
from keras import layers, ops


def gpt2(vocabulary, positions, width, heads, blocks):
    def normalized(x, name):
        return layers.LayerNormalization(epsilon=1e-5, name=name)(x)

    ids = keras.Input((None,), dtype="int32")
    words = layers.ReversibleEmbedding(vocabulary, width, name="wte")
    places = ops.cumsum(ops.ones_like(ids), axis=1) - 1
    x = words(ids) + layers.Embedding(positions, width, name="wpe")(places)
    for block in (f"h_{index}" for index in range(blocks)):
        packed = layers.Dense(3 * width, name=f"{block}_attn_c_attn")(
            normalized(x, f"{block}_ln_1")
        )
        parts = [layers.Reshape((-1, heads, width // heads))(p) for p in ops.split(packed, 3, -1)]
        mixed = layers.Reshape((-1, width))(ops.dot_product_attention(*parts, is_causal=True))
        x = x + layers.Dense(width, name=f"{block}_attn_c_proj")(mixed)
        inner = layers.Dense(4 * width, name=f"{block}_mlp_c_fc")(normalized(x, f"{block}_ln_2"))
        x = x + layers.Dense(width, name=f"{block}_mlp_c_proj")(ops.gelu(inner, approximate=True))
    return keras.Model(ids, words(normalized(x, "ln_f"), reverse=True))


def bert_classifier(vocabulary, positions, width, heads, blocks, inner_width, classes):
    def normalized(x, name):
        return layers.LayerNormalization(epsilon=1e-12, name=f"{name}_LayerNorm")(x)

    ids = keras.Input((None,), dtype="int32")
    places = ops.cumsum(ops.ones_like(ids), axis=1) - 1
    x = (
        layers.Embedding(vocabulary, width, name="word_embeddings")(ids)
        + layers.Embedding(positions, width, name="position_embeddings")(places)
        + layers.Embedding(2, width, name="token_type_embeddings")(ops.zeros_like(ids))
    )
    x = normalized(x, "embeddings")
    for block in (f"layer_{index}" for index in range(blocks)):
        attention = layers.MultiHeadAttention(heads, width // heads, name=f"{block}_attention")
        x = normalized(x + attention(x, x), f"{block}_attention_output")
        inner = layers.Dense(inner_width, "gelu", name=f"{block}_intermediate_dense")(x)
        x = x + layers.Dense(width, name=f"{block}_output_dense")(inner)
        x = normalized(x, f"{block}_output")
    pooled = layers.Dense(width, "tanh", name="pooler_dense")(x[:, 0])
    return keras.Model(ids, layers.Dense(classes, name="classifier")(pooled))


def bert_rename(name):
    name = name.replace("attention/self/", "attention/")
    return name.replace("attention/output/dense", "attention/attention_output")


def downloaded(name):
    """Returns the folder of a model's weights and config, or skips the test."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "config.json")
        return Path(hub.hf_hub_download(name, "model.safetensors")).parent
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def resnet18():
    def convolved(x, filters, size, stride, conv, norm):
        x = layers.ZeroPadding2D(size // 2)(x)  # "same" pads one side only where it strides.
        x = layers.Conv2D(filters, size, stride, use_bias=False, name=conv)(x)
        return layers.BatchNormalization(epsilon=1e-5, name=norm)(x)

    images = keras.Input((None, None, 3))
    x = ops.relu(convolved(images, 64, 7, 2, "conv1", "bn1"))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, filters in enumerate((64, 128, 256, 512), start=1):
        for index in range(2):
            block, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            y = ops.relu(convolved(x, filters, 3, stride, f"{block}.conv1", f"{block}.bn1"))
            y = convolved(y, filters, 3, 1, f"{block}.conv2", f"{block}.bn2")
            if stride == 2:
                x = convolved(x, filters, 1, 2, f"{block}.downsample.0", f"{block}.downsample.1")
            x = ops.relu(x + y)
    return keras.Model(images, layers.Dense(1000, name="fc")(layers.GlobalAveragePooling2D()(x)))
