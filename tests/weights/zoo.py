"""Every built-in layer with weights, in models that Keras 2 and Keras 3 build alike.

Sizes are equal wherever they can be, so that a tensor in the wrong variable still fits.
"""

import numpy as np

ROWS, STEPS, PLANES, CUBES, FILMS = (2,), (2, 2), (2, 2, 2), (2, 2, 2, 2), (2, 2, 2, 2, 2)
# Saved with traces, which is slow and stores nested variables under keys like "variables/3".
TRACED = ["Bidirectional", "TimeDistributed", "MultiHeadAttention", "Sequential", "Dense"]


def makers(keras):
    """Maps a label to an input's shape, and a function from keyword arguments to a layer."""
    layers = keras.layers

    def of(shape, kind, *arguments, **options):
        return shape, lambda **more: getattr(layers, kind)(*arguments, **options, **more)

    def around(shape, kind, inner):
        return shape, lambda **more: getattr(layers, kind)(inner(), **more)

    plain = [
        (ROWS, "Dense", 2),
        (ROWS, "EinsumDense", "ab,bc->ac", 2, None, "c"),
        (ROWS, "Embedding", 2, 2),
        (ROWS, "PReLU"),
        (ROWS, "BatchNormalization"),
        (ROWS, "LayerNormalization"),
        (ROWS, "GroupNormalization", 1),
        (ROWS, "Normalization"),
        *((STEPS, kind, 2) for kind in ("SimpleRNN", "LSTM", "GRU")),
        *((STEPS, f"{kind}1D", 2, 1) for kind in ("Conv", "SeparableConv")),
        *((PLANES, f"{kind}2D", 2, 1) for kind in ("Conv", "SeparableConv")),
        (CUBES, "Conv3D", 2, 1),
        (STEPS, "Conv1DTranspose", 2, 1),
        (PLANES, "Conv2DTranspose", 2, 1),
        (CUBES, "Conv3DTranspose", 2, 1),
        (STEPS, "DepthwiseConv1D", 1),
        (PLANES, "DepthwiseConv2D", 1),
        (PLANES, "ConvLSTM1D", 2, 1),
        (CUBES, "ConvLSTM2D", 2, 1),
        (FILMS, "ConvLSTM3D", 2, 1),
        (STEPS, "MultiHeadAttention", 2, 2),
        (STEPS, "Attention", True),
        (STEPS, "AdditiveAttention"),
        # Keras 3 only.
        (ROWS, "RMSNormalization"),
        (ROWS, "ReversibleEmbedding", 2, 2, False),
        (ROWS, "TernaryDense", 2),
        (STEPS, "GroupQueryAttention", 2, 2, 1),
        ((8, 1), "STFTSpectrogram", "log", 4, 2),
    ]
    return {
        **{kind: of(shape, kind, *rest) for shape, kind, *rest in plain if hasattr(layers, kind)},
        **{
            cell: around(STEPS, "RNN", lambda cell=cell: getattr(layers, cell)(2))
            for cell in ("SimpleRNNCell", "LSTMCell", "GRUCell")
        },
        "StackedRNNCells": around(STEPS, "RNN", lambda: [layers.GRUCell(2), layers.GRUCell(2)]),
        "Bidirectional": around(STEPS, "Bidirectional", lambda: layers.LSTM(2)),
        "TimeDistributed": around(STEPS, "TimeDistributed", lambda: layers.Dense(2)),
        "SpectralNormalization": around(ROWS, "SpectralNormalization", lambda: layers.Dense(2)),
        "Sequential": (
            ROWS,
            lambda **more: keras.Sequential(
                [layers.Dense(2), layers.BatchNormalization(), layers.Dense(2)], **more
            ),
        ),
    }


def zoo(keras, labels, named=lambda index: False):
    """One layer for each label, side by side. `named` says which of them get a name."""
    known, inputs, outputs = makers(keras), [], []
    for index, label in enumerate(labels):
        shape, make = known[label]
        layer = make(**{"name": f"my{label}"} if named(index) else {})
        inputs.append(x := keras.Input(shape))
        if label in ("Attention", "AdditiveAttention"):
            outputs.append(layer([x, x]))
        else:
            outputs.append(layer(x, x) if "Attention" in label else layer(x))
    return keras.Model(inputs, outputs)


def subclassed(keras, reverse=False):
    """With `reverse`, the attributes are made in another order and get other automatic names."""
    layers = keras.layers

    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.attention = layers.MultiHeadAttention(1, 2)
            self.mix = keras.Sequential([layers.Dense(2), layers.Dense(2)])
            self.norm = layers.BatchNormalization()

        def build(self, shape):
            self.gain = self.add_weight(name="w", shape=(2,), initializer="ones")

        def call(self, x):
            return self.norm(self.mix(self.attention(x, x))) * self.gain

    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            for name in ("last", "first") if reverse else ("first", "last"):
                setattr(self, name, layers.Dense(2))
            self.blocks = [Block(), Block()]
            self.memory = layers.GRU(2)

        def call(self, x):
            return self.last(self.memory(self.blocks[1](self.blocks[0](self.first(x)))))

    model = Tagger()
    model(np.ones((1, *STEPS), "f"))
    return model


def numbered(model):
    """Gives every weight values that no other one has."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(rng.uniform(0.1, 1, weight.shape).astype(np.asarray(weight.numpy()).dtype))
    return model
