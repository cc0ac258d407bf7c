"""Jobs unlike those in workloads.py, to show how far the speed carries. Their twins are in others_torch.py."""

from types import SimpleNamespace

import numpy as np

CLASSES = "sparse_categorical_crossentropy"


def _job(model, x, y, batch, loss):
    return SimpleNamespace(model=model, x=x, y=y, batch=batch, loss=loss)


def _floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def _labels(classes, *shape):
    return np.random.default_rng(0).integers(0, classes, shape).astype(np.int32)


def text_conv(keras, width=1.0):
    L, n = keras.layers, int(96 * width)
    model = keras.Sequential([keras.Input((200,), dtype="int32"), L.Embedding(15_000, n), L.Dropout(0.3)])
    for layer in L.Conv1D(n, 5, activation="relu"), L.MaxPooling1D(3), L.Conv1D(n, 5, activation="relu"):
        model.add(layer)
    for layer in L.GlobalMaxPooling1D(), L.Dense(n, activation="relu"), L.Dense(4, activation="softmax"):
        model.add(layer)
    return _job(model, _labels(15_000, 48 * 12, 200), _labels(4, 48 * 12), 48, CLASSES)


def unet(keras, width=1.0):
    L, n = keras.layers, int(16 * width)
    x = inputs = keras.Input((48, 48, 3))
    skips = []
    for filters in n, 2 * n:
        skips.append(L.Conv2D(filters, 3, padding="same", activation="relu")(x))
        x = L.MaxPooling2D()(skips[-1])
    x = L.Conv2D(4 * n, 3, padding="same", activation="relu")(x)
    for filters, size in (2 * n, 3), (n, 2):
        x = L.Concatenate()([L.Conv2DTranspose(filters, size, strides=2, padding="same")(x), skips.pop()])
        x = L.Conv2D(filters, 3, padding="same", activation="relu")(x)
    model = keras.Model(inputs, L.Conv2D(3, 1, activation="softmax")(x))
    return _job(model, _floats(16 * 8, 48, 48, 3), _labels(3, 16 * 8, 48, 48), 16, CLASSES)


def depthwise(keras, width=1.0):
    L, n = keras.layers, int(24 * width)

    def unit(layer, x, active=True):
        x = L.BatchNormalization()(layer(x))
        return L.ReLU(6.0)(x) if active else x

    inputs = keras.Input((48, 48, 3))
    x = unit(L.Conv2D(n, 3, strides=2, padding="same", use_bias=False), inputs)
    for filters, stride in (n, 1), (2 * n, 2), (2 * n, 1):
        y = unit(L.Conv2D(4 * x.shape[-1], 1, use_bias=False), x)
        y = unit(L.DepthwiseConv2D(3, strides=stride, padding="same", use_bias=False), y)
        y = unit(L.Conv2D(filters, 1, use_bias=False), y, active=False)
        x = x + y if stride == 1 else y
    model = keras.Model(inputs, L.Dense(10, activation="softmax")(L.GlobalAveragePooling2D()(x)))
    return _job(model, _floats(32 * 8, 48, 48, 3), _labels(10, 32 * 8), 32, CLASSES)


def masked_bilstm(keras, width=1.0):
    L, n, rows = keras.layers, int(80 * width), 32 * 16
    embedding = L.Embedding(8000, n, mask_zero=True)
    model = keras.Sequential([keras.Input((80,), dtype="int32"), embedding, L.Bidirectional(L.LSTM(n))])
    model.add(L.Dense(5, activation="softmax"))
    x = (1 + _labels(7999, rows, 80)) * (np.arange(80) < 40 + _labels(41, rows, 1))
    return _job(model, x, _labels(5, rows), 32, CLASSES)


def decoder(keras, width=1.0):
    L, n, words = keras.layers, 4 * int(32 * width), 16_000
    inputs = keras.Input((48,), dtype="int32")
    x = L.Embedding(words, n)(inputs)
    for _ in range(2):
        h = L.LayerNormalization()(x)
        x = x + L.MultiHeadAttention(4, n // 4)(h, h, use_causal_mask=True)
        x = x + L.Dense(n)(L.Dense(4 * n, activation="relu")(L.LayerNormalization()(x)))
    model = keras.Model(inputs, L.Dense(words, activation="softmax")(x))
    return _job(model, _labels(words, 16 * 4, 48), _labels(words, 16 * 4, 48), 16, CLASSES)


def recommender(keras, width=1.0):
    L, n, rows = keras.layers, int(48 * width), 512 * 16
    inputs = keras.Input((2,), dtype="int32")
    user, item = L.Embedding(200_000, n)(inputs[:, 0]), L.Embedding(50_000, n)(inputs[:, 1])
    x = L.Dense(128, activation="relu")(L.Concatenate()([user, item, user * item]))
    model = keras.Model(inputs, L.Dense(1, activation="sigmoid")(L.Dense(64, activation="relu")(x)))
    x = np.stack([_labels(200_000, rows), _labels(50_000, rows)], 1)
    return _job(model, x, _labels(2, rows, 1).astype(np.float32), 512, "binary_crossentropy")


def custom_cell(keras, width=1.0):
    L, ops, n = keras.layers, keras.ops, int(56 * width)

    class MinimalGatedCell(L.Layer):
        state_size = n

        def __init__(self):
            super().__init__()
            self.gate, self.candidate, self.norm = L.Dense(n, "sigmoid"), L.Dense(n), L.LayerNormalization()

        def build(self, shape):
            for layer, size in (self.gate, shape[-1] + n), (self.candidate, shape[-1] + n), (self.norm, n):
                layer.build((None, size))

        def call(self, x, states):
            forget = self.gate(ops.concatenate([x, states[0]], -1))
            new = ops.tanh(self.norm(self.candidate(ops.concatenate([x, forget * states[0]], -1))))
            h = states[0] + forget * (new - states[0])
            return h, [h]

    model = keras.Sequential([keras.Input((60, 12)), L.RNN(MinimalGatedCell(), return_sequences=True), L.Dense(3)])
    x = _floats(64 * 32, 60, 12)
    return _job(model, x, np.tanh(x[..., :3]), 64, "mse")


def _headline_layers(keras):
    """lamella's own, or the same as a Keras user would write them."""
    L, ops = keras.layers, keras.ops
    if hasattr(L, "WarpRBF"):
        return L.SegmentInput, L.MultiRNNCell, L.Maxout, L.WarpRBF

    def segments(window):
        def cut(x):
            padded, steps = ops.pad(x, [(0, 0), (0, window - 1), (0, 0)]), x.shape[1]
            return ops.reshape(
                ops.stack([padded[:, w : w + steps] for w in range(window)], 2), (-1, window, x.shape[2])
            )

        return cut

    def maxout(units):
        return lambda x: ops.max(ops.reshape(x, (-1, units, x.shape[-1] // units)), -1)

    class Warp(L.Layer):
        def __init__(self, count):
            super().__init__()
            self.keypoints, self.vectors = (self.add_weight((count, 3), "random_uniform") for _ in range(2))

        def call(self, inputs):
            points, amounts = inputs
            for k in range(amounts.shape[1]):
                bump = ops.exp(-1.5 * ops.sum(ops.square(points - self.keypoints[k]), -1, keepdims=True))
                points = points + amounts[:, k, None, None] * bump * self.vectors[k]
            return points

    return segments, L.StackedRNNCells, maxout, Warp


def headline(keras, width=1.0):
    L, ops, n = keras.layers, keras.ops, int(32 * width)
    segments, stacked, maxout, warp = _headline_layers(keras)
    inputs = keras.Input((100, 3))
    windows = L.Identity()(segments(4)(inputs[:, :24]))
    codes = L.RNN(stacked([L.GRUCell(n), L.LSTMCell(n)]))(windows, mask=ops.ones_like(windows[..., 0], "bool"))
    amounts = L.Dense(8)(maxout(2 * n)(L.Dense(8 * n)(ops.reshape(codes, (-1, 24 * n)))))
    x = _floats(32 * 32, 100, 3)
    return _job(keras.Model(inputs, warp(8)([inputs, amounts])), x, 1.1 * x, 32, "mse")
