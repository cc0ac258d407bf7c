"""A transformer block rates made-up reviews. The score is its accuracy on unseen ones.

The verdict is what follows "but", so counting words cannot find it: their order matters.
"""

import random
from typing import Any

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
sequence_length, embed_dim = 14, 32
subjects = ["The plot", "The acting", "The music", "It"]
adverbs = ["", "really ", "quite ", "very, very "]
opinions = [["dull", "awful", "clumsy", "tiresome"], ["great", "moving", "clever", "charming"]]


def clause(label: int) -> str:
    return f"{random.choice(subjects)} was {random.choice(adverbs)}{random.choice(opinions[label])}"


class TokenAndPositionEmbedding(layers.Layer):
    def __init__(self, sequence_length: int, vocabulary_size: int, embed_dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.tokens = layers.Embedding(input_dim=vocabulary_size, output_dim=embed_dim)
        self.positions = layers.Embedding(input_dim=sequence_length, output_dim=embed_dim)

    def call(self, inputs: Any) -> Any:
        positions = ops.arange(start=0, stop=ops.shape(inputs)[-1], step=1)
        return self.tokens(inputs) + self.positions(positions)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return ops.not_equal(inputs, 0)


class TransformerBlock(layers.Layer):
    def __init__(self, embed_dim: int, num_heads: int, hidden_dim: int, rate: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.attention = layers.MultiHeadAttention(num_heads=num_heads, key_dim=embed_dim // num_heads)
        self.feed_forward = keras.Sequential([layers.Dense(hidden_dim, activation="relu"), layers.Dense(embed_dim)])
        self.norm_1 = layers.LayerNormalization(epsilon=1e-6)
        self.norm_2 = layers.LayerNormalization(epsilon=1e-6)
        self.dropout = layers.Dropout(rate)
        self.supports_masking = True

    def call(self, inputs: Any, mask: Any = None, training: bool = False) -> Any:
        padding = None if mask is None else ops.cast(mask[:, None, :], "int32")
        attended = self.attention(inputs, inputs, attention_mask=padding)
        x = self.norm_1(inputs + self.dropout(attended, training=training))
        return self.norm_2(x + self.feed_forward(x))


labels = np.array([random.randrange(2) for _ in range(2048)])
reviews = [f"{clause(1 - label)}, but {clause(label).lower()}!" for label in labels]
split = 1536

vectorize = layers.TextVectorization(max_tokens=100, output_mode="int", output_sequence_length=sequence_length)
vectorize.adapt(reviews[:split])
print("Commonest words:", *vectorize.get_vocabulary()[2:7])
tokens = ops.convert_to_numpy(vectorize(reviews))

inputs = keras.Input(shape=(sequence_length,), dtype="int32")
x = TokenAndPositionEmbedding(sequence_length, vectorize.vocabulary_size(), embed_dim)(inputs)
x = TransformerBlock(embed_dim, num_heads=2, hidden_dim=32)(x)
x = layers.GlobalAveragePooling1D()(x)
outputs = layers.Dense(2, activation="softmax")(x)
model = keras.Model(inputs=inputs, outputs=outputs)
model.summary()

model.compile(optimizer="adam", loss="sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(tokens[:split], labels[:split], batch_size=32, epochs=5, verbose=2)

_, accuracy = model.evaluate(tokens[split:], labels[split:], verbose=0)
print(f"score: {accuracy:.4f}")
