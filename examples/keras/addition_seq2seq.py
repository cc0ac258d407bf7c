"""An encoder and a decoder turn "35+61" into "096". The score is the share of unseen sums that are exactly right."""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
characters = "0123456789+"


def encode(texts: list[str]) -> np.ndarray:
    indices = np.array([[characters.index(character) for character in text] for text in texts])
    return keras.utils.to_categorical(indices, len(characters)).astype("float32")


def decode(probabilities: np.ndarray) -> list[str]:
    return ["".join(characters[index] for index in row) for row in probabilities.argmax(axis=-1)]


pairs = np.random.default_rng(0).permutation([(a, b) for a in range(100) for b in range(100)])
questions = [f"{a:02}+{b:02}" for a, b in pairs]
answers = [f"{a + b:03}" for a, b in pairs]
x, y = encode(questions), encode(answers)
split = 9000

model = keras.Sequential(name="adder")
model.add(layers.Input((5, len(characters))))
model.add(layers.LSTM(48))
model.add(layers.RepeatVector(3))
model.add(layers.LSTM(48, return_sequences=True))
model.add(layers.TimeDistributed(layers.Dense(len(characters), activation="softmax")))
model.summary()

epochs, batch_size = 15, 50
schedule = keras.optimizers.schedules.CosineDecay(0.015, decay_steps=epochs * split // batch_size)
optimizer = keras.optimizers.Adam(schedule, global_clipnorm=1.0)
model.compile(loss="categorical_crossentropy", optimizer=optimizer, metrics=["accuracy"])
model.fit(x[:split], y[:split], batch_size=batch_size, epochs=epochs, verbose=2)

guesses = decode(model.predict(x[split:], verbose=0))
for question, guess in zip(questions[split : split + 5], guesses, strict=False):
    print(f"{question} = {guess}")
print(f"score: {np.mean(np.array(guesses) == answers[split:]):.4f}")
