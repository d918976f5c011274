"""BERT and ResNet-18 in plain Keras, with the renames that lead PyTorch's weights to them."""

import re

import keras
from keras import layers, ops


def bert(vocabulary=30522, width=384, depth=6, heads=12, hidden=1536, positions=512):
    ids = keras.Input((None,), dtype="int32")
    places = ops.cumsum(ops.ones_like(ids), axis=1) - 1
    x = (
        layers.Embedding(vocabulary, width, name="word_embeddings")(ids)
        + layers.Embedding(positions, width, name="position_embeddings")(places)
        + layers.Embedding(2, width, name="token_type_embeddings")(ops.zeros_like(ids))
    )
    x = layers.LayerNormalization(epsilon=1e-12, name="embeddings_LayerNorm")(x)
    mask = ops.not_equal(ids, 0)[:, None, :]
    for index in range(depth):
        block = f"layer_{index}"
        attention = layers.MultiHeadAttention(heads, width // heads, name=f"{block}_attention")
        x = x + attention(x, x, attention_mask=mask)
        x = layers.LayerNormalization(epsilon=1e-12, name=f"{block}_attention_output_LayerNorm")(x)
        inner = layers.Dense(hidden, "gelu", name=f"{block}_intermediate_dense")(x)
        x = x + layers.Dense(width, name=f"{block}_output_dense")(inner)
        x = layers.LayerNormalization(epsilon=1e-12, name=f"{block}_output_LayerNorm")(x)
    return keras.Model(ids, x)


def bert_name(name):
    name = name.replace("attention/self/", "attention/")
    return re.sub("attention/output/dense", "attention/attention_output", name)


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
