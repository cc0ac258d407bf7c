"""A convolutional autoencoder cleans noisy digits. The score is the share of unseen digits' variance it explains."""

from typing import Any

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

keras.utils.set_random_seed(0)
noise = 0.3


class Denoiser(keras.Model):
    def __init__(self, latent_dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.corrupt = layers.GaussianNoise(noise)
        self.encoder = keras.Sequential(
            [
                layers.Conv2D(16, 3, strides=2, padding="same", activation="relu"),
                layers.Flatten(),
                layers.Dense(latent_dim, kernel_regularizer=keras.regularizers.L2(1e-5)),
            ]
        )
        self.decoder = keras.Sequential(
            [
                layers.Dense(4 * 4 * 16, activation="relu"),
                layers.Reshape((4, 4, 16)),
                layers.Conv2DTranspose(8, 3, strides=2, padding="same", activation="relu"),
                layers.Conv2D(1, 3, padding="same", activation="sigmoid"),
            ]
        )

    def call(self, images: Any, training: bool = False) -> Any:
        return self.decoder(self.encoder(self.corrupt(images, training=training)))


images = load_digits().images.reshape(-1, 8, 8, 1).astype("float32") / 16
x_train, x_test = train_test_split(images, test_size=0.25, random_state=0)
noisy = x_test + np.random.default_rng(0).normal(0, noise, x_test.shape)

autoencoder = Denoiser(latent_dim=16)
autoencoder.compile(optimizer=keras.optimizers.Adam(5e-3), loss="binary_crossentropy")
autoencoder.fit(x=x_train, y=x_train, epochs=15, batch_size=32, shuffle=True, verbose=2)
print("Codes:", autoencoder.encoder(noisy[:4]).shape)

cleaned = autoencoder.predict(noisy, verbose=0)
print(f"score: {1 - np.mean((cleaned - x_test) ** 2) / x_test.var(axis=0).mean():.4f}")
