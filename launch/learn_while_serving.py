"""Two classifiers learn digits, a generation at a time, while the main thread asks them."""

import functools
import time

import keras
import numpy as np

import distdispatch as dd
from distdispatch.recipes import handwriting


def classifier(width: int) -> keras.Model:
    layers = [keras.layers.Dense(width, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def main() -> None:
    training, (pixels, labels) = handwriting.load()
    builders = {f"width {width}": functools.partial(classifier, width) for width in (32, 128)}
    with dd.ModelGroup(builders) as group:
        for _ in range(4):
            group.learn(training, epochs=10)
            served = 0
            while group.is_learning:
                group.predict("width 32", pixels[:1])
                served += 1
                time.sleep(0.01)
            group.wait()
            for name in builders:
                answer = group.predict(name, pixels)
                accuracy = np.mean(answer.value.argmax(axis=1) == labels)
                print(f"generation {answer.generation}, {name}: accuracy {accuracy:.3f}")
            print(f"  {served} requests were served meanwhile")


if __name__ == "__main__":
    main()
