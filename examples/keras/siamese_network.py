"""Twin networks with shared weights tell whether two images show one digit. The score is accuracy on unseen pairs."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
margin = 1.0


def make_pairs(images: np.ndarray, labels: np.ndarray, count: int) -> tuple[list[np.ndarray], np.ndarray]:
    first = rng.integers(len(images), size=count)
    same = rng.random(count) < 0.5
    second = [rng.choice(np.flatnonzero((labels == labels[i]) == match)) for i, match in zip(first, same, strict=True)]
    return [images[first], images[second]], same.astype("float32")[:, None]


def euclidean_distance(vectors: list[Any]) -> Any:
    a, b = vectors
    return ops.sqrt(ops.maximum(ops.sum(ops.square(a - b), axis=1, keepdims=True), keras.backend.epsilon()))


def contrastive_loss(y_true: Any, y_pred: Any) -> Any:
    return ops.mean(y_true * ops.square(y_pred) + (1 - y_true) * ops.square(ops.maximum(margin - y_pred, 0)))


def pair_accuracy(y_true: Any, y_pred: Any) -> Any:
    return ops.equal(y_true, ops.cast(y_pred < margin / 2, y_true.dtype))


digits = load_digits()
x_train, x_test, y_train, y_test = train_test_split(digits.images / 16, digits.target, test_size=0.25, random_state=0)
train_pairs, train_same = make_pairs(x_train, y_train, 6400)
test_pairs, test_same = make_pairs(x_test, y_test, 1024)

image = layers.Input((8, 8))
x = layers.Flatten()(image)
x = layers.Dense(128, use_bias=False)(x)
x = layers.BatchNormalization(momentum=0.9)(x)
x = layers.ReLU()(x)
x = layers.Dense(64, activation="tanh")(x)
tower = keras.Model(image, layers.Dense(16)(x), name="tower")

left, right = layers.Input((8, 8), name="left"), layers.Input((8, 8), name="right")
distance = layers.Lambda(euclidean_distance, output_shape=(1,))([tower(left), tower(right)])
siamese = keras.Model(inputs=[left, right], outputs=distance)
siamese.summary()

siamese.compile(loss=contrastive_loss, optimizer="RMSprop", metrics=[pair_accuracy])
siamese.fit(train_pairs, train_same, batch_size=64, epochs=10, verbose=2)

_, accuracy = siamese.evaluate(test_pairs, test_same, verbose=0)
print(f"score: {accuracy:.4f}")
