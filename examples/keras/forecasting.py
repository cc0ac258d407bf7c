"""Forecasts a made-up temperature six hours ahead from windows of a day.

The score is the share of the squared error of "it stays as it is" that the model removes, on the latest hours.
"""

import os
import tempfile
from typing import Any

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
past, ahead = 24, 6

hours = np.arange(3000)
pressure = np.convolve(rng.normal(size=len(hours)), np.hanning(24), mode="same")
temperature = 12 + 4 * np.sin(2 * np.pi * hours / 24) + np.roll(pressure, ahead) + rng.normal(0, 0.5, len(hours))
readings = np.stack([temperature, pressure], axis=1).astype("float32")
readings = (readings - readings[:2000].mean(axis=0)) / readings[:2000].std(axis=0)


def windows(start: int, stop: int, shuffle: bool = False) -> Any:
    part = readings[start:stop]
    return keras.utils.timeseries_dataset_from_array(
        part[:-ahead], part[past + ahead - 1 :, :1], sequence_length=past, batch_size=64, shuffle=shuffle, seed=0
    )


train, validation, test = windows(0, 2000, shuffle=True), windows(2000, 2400), windows(2400, 3000)
for inputs, targets in train.take(1):
    print("A batch:", inputs.shape, targets.shape)

model = keras.Sequential(
    [
        keras.Input(shape=(past, 2)),
        layers.Conv1D(16, 5, padding="causal", activation="relu"),
        layers.GRU(16),
        layers.Dense(1),
    ]
)
model.compile(optimizer=keras.optimizers.Adam(learning_rate=0.01), loss="mse", metrics=["mae"])

with tempfile.TemporaryDirectory() as folder:
    path = os.path.join(folder, "best.weights.h5")
    callbacks = [
        keras.callbacks.ModelCheckpoint(path, monitor="val_loss", save_best_only=True, save_weights_only=True),
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1),
    ]
    history = model.fit(train, epochs=8, validation_data=validation, callbacks=callbacks, verbose=2)
    model.load_weights(path)
print("Best epoch:", np.argmin(history.history["val_loss"]) + 1)

naive = np.concatenate([inputs.numpy()[:, -1, :1] - targets.numpy() for inputs, targets in test])
mse, mae = model.evaluate(test, verbose=0)
print(f"score: {1 - mse / np.mean(naive**2):.4f}")
