"""A bidirectional LSTM tells whether a padded sequence ends higher than it starts. The score is its accuracy.

The test sequences get far more padding than the training ones, and the mask keeps it from changing any answer.
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
vocabulary_size = 12


def make_data(count: int, maxlen: int) -> tuple[np.ndarray, np.ndarray]:
    sequences = [rng.integers(1, vocabulary_size, size=rng.integers(3, 11)) for _ in range(count)]
    labels = np.array([sequence[-1] > sequence[0] for sequence in sequences], dtype="float32")
    return keras.utils.pad_sequences(sequences, maxlen=maxlen, padding="post"), labels


x_train, y_train = make_data(4096, maxlen=10)
x_test, y_test = make_data(512, maxlen=40)

inputs = keras.Input(shape=(None,), dtype="int32")
x = layers.Embedding(vocabulary_size, 16, mask_zero=True)(inputs)
x = layers.Bidirectional(layers.LSTM(16, return_sequences=True))(x)
# Keras 3.16 does not hand the mask on from one recurrent layer to the next.
x = layers.Bidirectional(layers.LSTM(16))(x, mask=keras.ops.not_equal(inputs, 0))
outputs = layers.Dense(1, activation="sigmoid")(x)
model = keras.Model(inputs, outputs)
model.summary()

model.compile(optimizer=keras.optimizers.Adam(5e-3), loss="binary_crossentropy", metrics=["accuracy"])
model.fit(x_train, y_train, batch_size=32, epochs=10, verbose=2)

short, long = model.predict(x_test[:, :10], verbose=0), model.predict(x_test, verbose=0)
np.testing.assert_allclose(short, long, atol=1e-4, err_msg="Padding changed an answer")

results = model.evaluate(x_test, y_test, verbose=0, return_dict=True)
print(f"score: {results['accuracy']:.4f}")
