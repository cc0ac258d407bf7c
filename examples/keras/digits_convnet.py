"""A convolutional network reads scikit-learn's 8 by 8 digits. The score is its accuracy on unseen ones."""

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

keras.utils.set_random_seed(0)
num_classes = 10

digits = load_digits()
images = np.expand_dims(digits.images, -1).astype("float32")
labels = keras.utils.to_categorical(digits.target, num_classes)
x_train, x_test, y_train, y_test = train_test_split(images, labels, test_size=0.25, random_state=0)

model = keras.Sequential(
    [
        keras.Input(shape=(8, 8, 1)),
        layers.Rescaling(1 / 16),
        layers.Conv2D(32, kernel_size=(3, 3), padding="same", activation="relu"),
        layers.MaxPooling2D(pool_size=(2, 2)),
        layers.Conv2D(64, kernel_size=(3, 3), padding="same", activation="relu"),
        layers.MaxPooling2D(pool_size=(2, 2)),
        layers.Flatten(),
        layers.Dropout(0.3),
        layers.Dense(num_classes, activation="softmax"),
    ]
)
model.summary()

model.compile(loss="categorical_crossentropy", optimizer=keras.optimizers.Adam(3e-3), metrics=["accuracy"])
stop = keras.callbacks.EarlyStopping(monitor="val_loss", patience=4, restore_best_weights=True)
model.fit(x_train, y_train, batch_size=32, epochs=12, validation_split=0.1, callbacks=[stop], verbose=2)

loss, accuracy = model.evaluate(x_test, y_test, verbose=0)
print(f"score: {accuracy:.4f}")
