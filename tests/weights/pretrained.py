"""ResNet-18 in plain Keras, with PyTorch's names for its layers."""

import keras
from keras import layers, ops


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
