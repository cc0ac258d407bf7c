"""Class weights help find the 2% of made-up payments that are fraud. The score is the two classes' mean recall."""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

count = 24000
fraud = (rng.random(count) < 0.02).astype("uint8")
measures = (rng.normal(size=(count, 6)) + 0.8 * fraud[:, None]) * [1, 5, 20, 100, 500, 2000] + 50
merchant = np.where(rng.random(count) < 0.5 * fraud, 7, rng.integers(8, size=count))
columns = {"measures": measures.astype("float32"), "merchant": merchant[:, None]}
x_train, x_val, x_test = (
    {name: np.split(column, [12000, 16000])[i] for name, column in columns.items()} for i in range(3)
)
y_train, y_val, y_test = np.split(fraud[:, None], [12000, 16000])

counts = np.bincount(y_train[:, 0])
class_weight = {label: len(y_train) / (2 * total) for label, total in enumerate(counts)}
print(f"{counts[1]} of {len(y_train)} training payments are fraud")

normalize = layers.Normalization()
normalize.adapt(x_train["measures"])
inputs = {
    "measures": keras.Input(shape=(6,), name="measures"),
    "merchant": keras.Input(shape=(1,), name="merchant", dtype="int32"),
}
one_hot = layers.CategoryEncoding(num_tokens=8, output_mode="multi_hot")(inputs["merchant"])
x = layers.concatenate([normalize(inputs["measures"]), one_hot])
x = layers.Dense(32, activation="relu")(x)
x = layers.Dropout(0.3)(x)
model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(x))

metrics = [
    keras.metrics.FalsePositives(name="fp"),
    keras.metrics.TrueNegatives(name="tn"),
    keras.metrics.Precision(name="precision"),
    keras.metrics.Recall(name="recall"),
    keras.metrics.AUC(name="prc", curve="PR"),
]
model.compile(optimizer=keras.optimizers.Adam(1e-2), loss="binary_crossentropy", metrics=metrics)
model.fit(
    x_train,
    y_train,
    batch_size=500,
    epochs=20,
    validation_data=(x_val, y_val),
    class_weight=class_weight,
    callbacks=[keras.callbacks.EarlyStopping(monitor="val_prc", mode="max", patience=5, restore_best_weights=True)],
    verbose=2,
)

results = model.evaluate(x_test, y_test, batch_size=500, verbose=0, return_dict=True)
specificity = results["tn"] / (results["tn"] + results["fp"])
print(f"score: {(results['recall'] + specificity) / 2:.4f}")
