"""Dense layers beside a flattened image compute what PyTorch's do. NumPy stands in for it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import distdispatch as dd
from tests.weights.nets import npz
from tests.weights.peft_files import random

IMAGE, WEIGHT = random(2, 2, 3, 4), random(5, 24)
FLAT = IMAGE.transpose(0, 3, 1, 2).reshape(2, -1)


def fc():
    return layers.Dense(5, use_bias=False, name="fc")


def stack(*parts, shape=IMAGE.shape[1:]):
    return keras.Sequential([keras.Input(shape), *parts])


class Subclassed(keras.Model):
    def __init__(self, flatten):
        super().__init__()
        self.pool, self.flatten, self.fc = layers.MaxPooling2D(1), flatten, fc()

    def call(self, x):
        return self.fc(self.flatten(self.pool(x)))


def loaded(model, folder, x=IMAGE, transform=None, **tensors):
    model(x)
    path = npz(folder / "m", **{k.replace("__", "."): v for k, v in tensors.items()})
    dd.load_into(model, dd.Source(path, layout="torch", transform=transform))
    return model(x)


MODELS = {
    "flatten": lambda: stack(layers.MaxPooling2D(1), layers.Flatten(), layers.Dropout(0.5), fc()),
    "reshape": lambda: stack(layers.ReLU(negative_slope=1), layers.Reshape((-1,)), fc()),
    "nested": lambda: stack(stack(layers.Flatten()), stack(fc(), shape=(24,))),
    "permuted by hand": lambda: stack(layers.Permute((3, 1, 2)), layers.Flatten(), fc()),
    "subclassed": lambda: Subclassed(layers.Flatten()),
    "operation": lambda: Subclassed(lambda x: ops.reshape(x, (x.shape[0], -1))),
    "inside a graph": lambda: stack(Subclassed(layers.Flatten())),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_dense_layer_gets_its_inputs_in_keras_order(name, tmp_path):
    found = loaded(MODELS[name](), tmp_path, fc__weight=WEIGHT)
    np.testing.assert_allclose(found, FLAT @ WEIGHT.T, atol=1e-5)


def test_a_norm_and_other_features_may_come_between(tmp_path):
    image, more = keras.Input(IMAGE.shape[1:]), keras.Input((2,))
    flat = layers.LayerNormalization(center=False, epsilon=0, name="norm")(layers.Flatten()(image))
    model = keras.Model([image, more], fc()(layers.Concatenate()([more, flat])))
    x, gain, weight = random(2, 2), random(24), random(5, 26)
    found = loaded(model, tmp_path, [IMAGE, x], fc__weight=weight, norm__weight=gain)
    normed = (FLAT - FLAT.mean(1, keepdims=True)) / FLAT.std(1, keepdims=True) * gain
    np.testing.assert_allclose(found, np.hstack([x, normed]) @ weight.T, atol=1e-4)


def test_of_sequences_only_those_from_a_convolution_have_their_channels_first(tmp_path):
    x = random(2, 6, 4)
    for parts, flat in [([], x), ([layers.MaxPooling1D(1)], x.transpose(0, 2, 1))]:
        model = stack(*parts, layers.Flatten(), fc(), shape=(6, 4))
        found = loaded(model, tmp_path, x, fc__weight=WEIGHT)
        np.testing.assert_allclose(found, flat.reshape(2, -1) @ WEIGHT.T, atol=1e-5)


def test_the_frames_of_a_film_are_images(tmp_path):
    each, film = layers.TimeDistributed, IMAGE[None]
    for parts in ([each(layers.Flatten()), fc()], [each(stack(layers.Flatten(), fc()))]):
        found = loaded(stack(*parts, shape=IMAGE.shape), tmp_path, film, fc__weight=WEIGHT)
        np.testing.assert_allclose(found[0], FLAT @ WEIGHT.T, atol=1e-5)


def test_a_dense_layer_that_makes_an_image_gets_its_outputs_in_keras_order(tmp_path):
    x, weight, bias = random(2, 5), random(24, 5), random(24)
    parts = layers.Dense(24, name="fc"), layers.Reshape((2, 3, 4)), layers.UpSampling2D(1)
    found = loaded(stack(*parts, shape=(5,)), tmp_path, x, fc__weight=weight, fc__bias=bias)
    expected = (x @ weight.T + bias).reshape(2, 4, 2, 3).transpose(0, 2, 3, 1)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_call_that_cannot_be_traced_is_refused_unless_a_transform_reorders(tmp_path):
    class Untraceable(Subclassed):
        def call(self, x):
            return super().call(tf.identity(x))

    def transform(name, array):
        return array.reshape(5, 4, 2, 3).transpose(0, 2, 3, 1).reshape(5, -1)

    with pytest.raises(ValueError, match=r"'fc/kernel' seems to follow a flattened image"):
        loaded(Untraceable(layers.Flatten()), tmp_path, fc__weight=WEIGHT)
    for model in (Untraceable(layers.Flatten()), MODELS["flatten"]()):
        found = loaded(model, tmp_path, transform=transform, fc__weight=WEIGHT)
        np.testing.assert_allclose(found, FLAT @ WEIGHT.T, atol=1e-5)
