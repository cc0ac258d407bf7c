"""A vision transformer reads scikit-learn's digits, patch by patch. The score is its accuracy on unseen ones."""

from typing import Any

import keras
from keras import layers, ops
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

keras.utils.set_random_seed(0)
patch_size, width, depth = 4, 32, 2


class Patches(layers.Layer):
    def __init__(self, size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = size

    def call(self, images: Any) -> Any:
        patches = ops.image.extract_patches(images, size=self.size, strides=self.size // 2)
        batch, rows, columns, features = ops.shape(patches)
        return ops.reshape(patches, (batch, rows * columns, features))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "size": self.size}


class ClassTokenAndPositions(layers.Layer):
    def build(self, input_shape: tuple[int, ...]) -> None:
        _, count, features = input_shape
        self.token = self.add_weight(name="token", shape=(1, 1, features), initializer="zeros")
        self.positions = self.add_weight(
            name="positions", shape=(count + 1, features), initializer=keras.initializers.RandomNormal(stddev=0.5)
        )

    def call(self, patches: Any) -> Any:
        tokens = ops.tile(self.token, (ops.shape(patches)[0], 1, 1))
        return ops.concatenate([tokens, patches], axis=1) + self.positions


digits = load_digits()
images = digits.images[..., None].astype("float32")
x_train, x_test, y_train, y_test = train_test_split(images, digits.target, test_size=0.25, random_state=0)

normalize = layers.Normalization()
normalize.adapt(x_train)

inputs = keras.Input(shape=(8, 8, 1))
x = layers.Dense(width)(Patches(patch_size)(normalize(inputs)))
x = ClassTokenAndPositions()(x)
for _ in range(depth):
    normal = layers.LayerNormalization(epsilon=1e-6)(x)
    x = layers.Add()([x, layers.MultiHeadAttention(num_heads=2, key_dim=width // 2, dropout=0.1)(normal, normal)])
    hidden = layers.Dense(2 * width, activation=keras.activations.gelu)(layers.LayerNormalization(epsilon=1e-6)(x))
    x = x + layers.Dense(width)(hidden)
logits = layers.Dense(10)(layers.LayerNormalization(epsilon=1e-6)(x[:, 0]))
model = keras.Model(inputs=inputs, outputs=logits)

model.compile(
    optimizer=keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(5e-3, 650), weight_decay=1e-4),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=[
        keras.metrics.SparseCategoricalAccuracy(name="accuracy"),
        keras.metrics.SparseTopKCategoricalAccuracy(3, name="top-3-accuracy"),
    ],
)
model.fit(x_train, y_train, batch_size=32, epochs=15, verbose=2)

_, accuracy, top_3 = model.evaluate(x_test, y_test, verbose=0)
print(f"Among the first three guesses: {top_3:.1%}")
print(f"score: {accuracy:.4f}")
