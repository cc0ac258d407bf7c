"""Features learned on the digits 0 to 4 are frozen, reused for 5 to 9, then fine-tuned. The score is test accuracy."""

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

keras.utils.set_random_seed(0)

digits = load_digits()
images, low = digits.images[..., None].astype("float32") / 16, digits.target < 5
x_train, x_test, y_train, y_test = train_test_split(
    images[~low], digits.target[~low] - 5, train_size=320, random_state=0
)


def train(model: keras.Model, x: np.ndarray, y: np.ndarray, learning_rate: float, epochs: int) -> None:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=keras.optimizers.Adam(learning_rate), loss=loss, metrics=["accuracy"])
    model.fit(x, y, epochs=epochs, verbose=2)


pretrained = keras.Sequential(
    [
        keras.Input(shape=(8, 8, 1)),
        layers.Conv2D(16, 3, use_bias=False),
        layers.BatchNormalization(momentum=0.9),
        layers.Activation("relu"),
        layers.SeparableConv2D(32, 3, activation="relu", name="top"),
        layers.AveragePooling2D(2),
        layers.Flatten(name="features"),
        layers.Dense(5),
    ]
)
train(pretrained, images[low], digits.target[low], learning_rate=5e-3, epochs=5)

base = keras.Model(pretrained.inputs[0], pretrained.get_layer("features").output, name="base")
base.trainable = False
inputs = keras.Input(shape=(8, 8, 1))
x = base(inputs, training=False)
x = layers.Dropout(0.1)(x)
model = keras.Model(inputs, layers.Dense(5)(x))
model.summary(show_trainable=True)

before = base.get_weights()
train(model, x_train, y_train, learning_rate=2e-2, epochs=15)
for old, new in zip(before, base.get_weights(), strict=True):
    np.testing.assert_array_equal(old, new, err_msg="A frozen weight changed")

base.trainable = True
for layer in base.layers:
    layer.trainable = layer.name == "top"
print("Weights to fine-tune:", len(model.trainable_weights))
train(model, x_train, y_train, learning_rate=2e-3, epochs=10)

_, accuracy = model.evaluate(x_test, y_test, verbose=0)
print(f"score: {accuracy:.4f}")
