"""Shards, assets, older paths, files as people have them, and files that must be refused."""

import gzip
import io
import json
import os
import pickle
import shutil
import stat
import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import lamella
from lamella import Input, Model, Sequential, errors, layers
from lamella.models.saving.notes import noting, take_notes
from lamella.saving import load_model
from tests.helpers import assert_close, assert_same, classifier, line

KERNEL = "layers/dense/vars/0"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.weights.h5"


@pytest.fixture
def whole(tmp_path):
    return tmp_path / "model.keras"


def stack(k, *units):
    return k.Sequential([k.Input((16,)), *(k.layers.Dense(n, bias_initializer="uniform") for n in units)])


def test_keras_shards_load(keras, tmp_path):
    source, model, index = stack(keras, 16, 16, 16), stack(lamella, 16, 16, 16), tmp_path / "x.weights.json"
    source.compile("adam", "mse")
    source.optimizer.build(source.trainable_weights)
    for variable in source.optimizer.variables[2:]:
        variable.assign(np.random.default_rng(0).random(variable.shape))
    source.optimizer.iterations.assign(5)
    source.save_weights(index, max_shard_size=1040 / 2**30)  # so a layer spans two
    model.compile("adam", "mse")
    model.load_weights(index)
    assert_same(model.get_weights(), source.get_weights())
    assert_close(model.optimizer.variables, [x.numpy() for x in source.optimizer.variables])
    (tmp_path / "x_00002.weights.h5").unlink()
    with pytest.raises(FileNotFoundError, match="x_00002"):
        model.load_weights(index)


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        (["../model.weights.h5"], "not a file in the same folder"),
        (["sub\\model.weights.h5"], "not a file in the same folder"),
        ([".."], "not a file in the same folder"),
        (["model.weights.h5", "copy.weights.h5"], "twice"),
        ([3], "a list of shards"),
        ([], r"shapes \[\]"),
    ],
)
def test_bad_lists_of_shards_are_refused(shards, message, path):
    line(1).save_weights(path)
    shutil.copy(path, path.with_name("copy.weights.h5"))
    path.with_suffix(".json").write_text(json.dumps({"weight_map": {"/layers/dense/vars": shards}}))
    with pytest.raises(ValueError, match=message):
        line(0).load_weights(path.with_suffix(".json"))


@pytest.mark.parametrize(
    ("units", "kept", "message"),
    [((4, 5), 2, r"Dense 'b'.*\(4, 3\)"), ((4,), 2, "no layer for.*dense_1"), ((4, 3, 2), 4, "Dense 'c'")],
)
def test_skip_mismatch_loads_what_fits_and_names_the_rest(units, kept, message, path):
    source, model = stack(lamella, 4, 3), Sequential([Input((16,))])
    for n, name in zip(units, "abc", strict=False):
        model.add(layers.Dense(n, name=name))
    for x in source, model:
        x.compile("sgd", "mse")
    source.optimizer.iterations.assign(3)
    source.save_weights(path)
    before = model.get_weights()
    with pytest.warns(UserWarning, match=message):
        model.load_weights(path, skip_mismatch=True)
    assert_same(model.get_weights(), source.get_weights()[:kept] + before[kept:])
    assert int(model.optimizer.iterations) == 0


def test_dropout_goes_on_with_the_draws_that_were_next(path, whole):
    def make():
        return Sequential([Input((4, 8)), layers.Dropout(0.5), layers.GRU(8, dropout=0.5), layers.GaussianNoise(1)])

    model, twin, x = make(), make(), np.ones((2, 4, 8), "float32")
    model(x, training=True)
    model.save(whole)
    model.save_weights(path)
    twin.load_weights(path)
    assert_same([twin(x, training=True), load_model(whole)(x, training=True)], [model(x, training=True)] * 2)


def test_a_file_without_random_state_leaves_it_alone(path, keras):
    keras.Sequential([keras.Input((2,)), keras.layers.Dropout(0.5), keras.layers.Dense(1)]).save_weights(path)
    model = Sequential([Input((2,)), layers.Dropout(0.5), layers.Dense(1)])
    before = model.variables[-1].numpy()
    model.load_weights(path)
    assert_same(model.variables[-1], before)


def test_notes_travel_in_a_file_that_keras_opens(whole, keras):
    model = line(2)
    with noting(model, {"wait": 2**80, "best": [model.weights[0], np.arange(3)]}):
        model.save(whole)
    notes = take_notes(loaded := load_model(whole))
    assert notes["wait"] == 2**80 and take_notes(loaded) is None
    assert_same(notes["best"], [np.float32([[2]]), np.arange(3)])
    assert keras.saving.load_model(whole).get_weights()[0] == 2


@pytest.mark.parametrize("separator", ["/", "\\"])
def test_the_paths_of_keras_2_are_read(separator, path):
    def make():
        x = Input((3, 4))
        y = layers.Dense(4)(layers.Dropout(0.1)(layers.Dense(4)(x)))
        return Model(x, layers.MultiHeadAttention(2, 2)(y, y))

    source, model = make(), make()
    parts = ["dense", "dense_2", *(f"multi_head_attention/_{x}_dense" for x in ("query", "key", "value", "output"))]
    with h5py.File(path, "w") as file:
        for index, weight in enumerate(source.get_weights()):
            name = f"_layer_checkpoint_dependencies/{parts[index // 2]}".replace("/", separator)
            file[f"{name}/vars/{index % 2}"] = weight
        file["metrics/auc/vars/0"] = np.zeros(200)
    model.load_weights(path)
    assert_same(model.get_weights(), source.get_weights())


def test_bfloat16_is_read(path, keras):
    source, model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(3, dtype="bfloat16")]), stack(lamella, 3)
    source.save_weights(path)
    model.load_weights(path)
    assert_same(model.get_weights(), [x.astype("float32") for x in source.get_weights()])


@pytest.mark.parametrize("options", [{"dtype": ">f8"}, {"dtype": "f2"}, {"compression": "gzip", "fletcher32": True}])
def test_other_ways_to_store_numbers_are_read(options, path):
    with h5py.File(path, "w") as file:
        file.create_dataset(KERNEL, data=np.float32([[1.5]]), **options)
    (model := line(0)).load_weights(path)
    assert model.get_weights()[0] == 1.5


# Assets

LOOKUPS = {
    "integers": ("IntegerLookup", {"mask_token": 0}, [[7, 40, 7], [5, 7, 40]]),
    "weighted-integers": ("IntegerLookup", {"output_mode": "tf_idf"}, [[7, 40, 7], [5, 7, 9]]),
    "strings": ("StringLookup", {}, [["é", "b b", "é"], ["c", "é", "b b"]]),
    "text": ("TextVectorization", {}, ["the cat the", "a cat the"]),
    "weighted-text": ("TextVectorization", {"output_mode": "tf_idf"}, ["a b", "b"]),
}


@pytest.mark.parametrize("direction", ["to Keras", "from Keras"])
@pytest.mark.parametrize(("kind", "options", "data"), LOOKUPS.values(), ids=LOOKUPS)
def test_vocabularies_go_both_ways(kind, options, data, direction, whole, keras):
    pytest.importorskip("tensorflow")

    def make(k):
        class Holding(k.Model):
            def __init__(self, **kwargs):
                super().__init__(**kwargs)
                self.coder, self.built = getattr(k.layers, kind)(**options), True

        return Holding

    writer, reader = (lamella, keras) if direction == "to Keras" else (keras, lamella)
    source = make(writer)()
    source.coder.adapt(np.array(data))
    source.save(whole)
    target = reader.saving.load_model(whole, {"Holding": make(reader)})
    assert_close(np.asarray(target.coder(np.array(data))), np.asarray(source.coder(np.array(data))))


@pytest.mark.parametrize("direction", ["to Keras", "from Keras"])
@pytest.mark.parametrize(("mode", "room"), [("int", None), ("multi_hot", None), ("tf_idf", None), ("tf_idf", 8)])
def test_a_model_with_an_adapted_lookup_goes_both_ways(mode, room, direction, whole, keras):
    pytest.importorskip("tensorflow")
    writer, reader = (lamella, keras) if direction == "to Keras" else (keras, lamella)
    lookup = writer.layers.IntegerLookup(room, output_mode=mode, pad_to_max_tokens=bool(room))
    lookup.adapt(x := np.array([[7, 40, 7], [5, 7, 9]]))
    model = writer.Sequential([writer.Input((3,), dtype="int64"), lookup, writer.layers.Dense(2)])
    model.save(whole)
    assert_close(np.asarray(reader.saving.load_model(whole)(x)), np.asarray(model(x)))


class Labelled(layers.Layer):
    label = ""

    def call(self, x):
        return x

    def save_assets(self, dir_path):
        Path(dir_path, "label.txt").write_text(self.label)

    def load_assets(self, dir_path):
        self.label = Path(dir_path, "label.txt").read_text()


def test_a_layers_own_assets_are_kept(whole):
    model = Sequential([Input((1,)), Labelled(), Labelled()])
    model.layers[0].label, model.layers[1].label = "ab"
    model.save(whole)
    assert [x.label for x in load_model(whole, {"Labelled": Labelled}).layers] == ["a", "b"]


# As people have them


def rezip(path, rename=str, extra=(), compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = [(rename(name), archive.read(name)) for name in archive.namelist()]
    with zipfile.ZipFile(path, "w", compression) as archive, warnings.catch_warnings(action="ignore"):
        for name, data in [*members, *extra]:
            archive.writestr(name, data)
    return path


def unzip(path):
    shutil.unpack_archive(path, folder := path.with_name("folder"), "zip")
    return folder


FINDER = [("m/", ""), ("__MACOSX/m/._config.json", "x"), ("__MACOSX/m/._model.weights.h5", "x"), ("m/.DS_Store", "x")]
FORMS = {
    "compressed": lambda x: rezip(x, compression=zipfile.ZIP_DEFLATED),
    "by-the-finder": lambda x: rezip(x, "m/{}".format, FINDER, zipfile.ZIP_DEFLATED),
    "by-windows": lambda x: rezip(x, "m\\{}".format),
    "unzipped": unzip,
    "upper-case": lambda x: x.rename(x.with_name("MODEL.KERAS")),
    "as-zip": lambda x: x.rename(x.with_suffix(".zip")),
    "as-h5": lambda x: x.rename(x.with_suffix(".h5")),
}


@pytest.mark.parametrize("change", FORMS.values(), ids=FORMS)
def test_an_archive_loads_in_any_form(change, whole):
    line(3).save(whole)
    (model := line(0)).load_weights(changed := change(whole))
    assert model.get_weights()[0] == load_model(changed).get_weights()[0] == 3


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5", "model.weights.json"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>404</title>", "web page"),
        (gzip.compress(b"PK", mtime=0), "gzip"),
        (pickle.dumps([1]), "pickle"),
        (None, "folder"),
    ],
    ids=["empty", "lfs", "html", "gzip", "pickle", "folder"],
)
def test_what_is_no_model_is_named(data, message, name, tmp_path):
    (tmp_path / name).mkdir() if data is None else (tmp_path / name).write_bytes(data)
    for load in line(0).load_weights, load_model:
        with pytest.raises(ValueError, match=f"{name} .*(?s:.*){message}"):
            load(tmp_path / name)


@pytest.mark.skipif(os.name != "posix", reason="needs a pipe")
def test_a_pipe_is_not_waited_for(path):
    os.mkfifo(path)
    with pytest.raises(ValueError, match="expected a file"):
        line(0).load_weights(path)


# Refusals


def link_member():
    member = zipfile.ZipInfo("assets/vocabulary.txt")
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


ZIPS = {
    "parent": (lambda x: rezip(x, extra=[("assets/../../x", "")]), "leads out"),
    "absolute": (lambda x: rezip(x, extra=[("/x", "")]), "leads out"),
    "absolute-asset": (lambda x: rezip(x, extra=[("assets//x", "")]), "leads out"),
    "drive": (lambda x: rezip(x, extra=[("assets/C:x", "")]), "leads out"),
    "link": (lambda x: rezip(x, extra=[(link_member(), "other")]), "is a link"),
    "twice": (lambda x: rezip(x, extra=[("config.json", "{}")]), "two members"),
    "bomb": (lambda x: rezip(x, str, [("assets/x", bytes(65 << 20))], zipfile.ZIP_DEFLATED), "100 times"),
    "bzip2": (lambda x: rezip(x, compression=zipfile.ZIP_BZIP2), "other than deflate"),
    "npz": (lambda x: rezip(x, lambda name: name.replace(".h5", ".npz")), "no model.weights.h5, but holds.*npz"),
}


@pytest.mark.parametrize(("change", "message"), ZIPS.values(), ids=ZIPS)
def test_unsafe_archives_are_refused(change, message, whole):
    line(1).save(whole)
    with pytest.raises(errors.DamagedFileError, match=message):
        load_model(change(whole))


def virtual(file, other):
    layout = h5py.VirtualLayout((1, 1), "f4")
    layout[:] = h5py.VirtualSource(other, "x", (1, 1))
    file.create_virtual_dataset(KERNEL, layout)


def chunk(file, shape=(1, 1), **options):
    file.create_dataset(KERNEL, shape, "f4", **{"chunks": (1, 1)} | options).id.write_direct_chunk((0, 0), b"1234")


HDF5 = {
    "soft": (lambda f, _: f.update({"x": [[1.0]], KERNEL: h5py.SoftLink("/x")}), "has a link"),
    "external": (lambda f, other: f.update({KERNEL: h5py.ExternalLink(other, "/x")}), "has a link"),
    "linked-group": (lambda f, other: f.update({"layers": h5py.ExternalLink(other, "/")}), "has a link"),
    "storage": (lambda f, other: f.create_dataset(KERNEL, (1, 1), "f4", external=[(other, 0, 4)]), "external storage"),
    "virtual": (virtual, "virtual"),
    "text": (lambda f, _: f.update({KERNEL: [[b"a"]]}), "other than numbers"),
    "unwritten": (lambda f, _: f.create_dataset(KERNEL, (1, 1), "f4"), "not stored whole"),
    "chunk-missing": (lambda f, _: chunk(f, (2, 1)), "not stored whole"),
    "huge": (lambda f, _: chunk(f, (1 << 20, 1 << 20)), "would unpack"),
    "huge-chunk": (lambda f, _: chunk(f, chunks=(1, 1 << 28), maxshape=(1, None), compression="gzip"), "would unpack"),
    "plugin": (lambda f, _: chunk(f, compression=40000, allow_unknown_filter=True), "a filter other than"),
    "undecodable": (lambda f, _: chunk(f, compression="gzip"), "cannot be read"),
    "deep": (lambda f, _: f.create_group("a/" * 600), "levels of groups"),
    "circular": (lambda f, _: f.update({KERNEL: f}), "got arrays of shapes"),
}


@pytest.mark.parametrize(("write", "message"), HDF5.values(), ids=HDF5)
def test_unsafe_weights_are_refused(write, message, path):
    with h5py.File(other := path.with_name("other"), "w") as file:
        file["x"] = [[1.0]]
    with h5py.File(path, "w") as file:
        write(file, str(other))
    with pytest.raises(ValueError, match=message):
        line(1).load_weights(path)


def test_a_late_fault_changes_nothing(path):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        for index, weight in enumerate(classifier().get_weights()):
            name = f"layers/{['dense', 'dense_1'][index // 2]}/vars/{index % 2}"
            last = file.create_dataset(name, data=weight + 1, compression="gzip")
        last.id.write_direct_chunk((0,), b"not gzip")
    path.write_bytes(buffer.getvalue())
    before = (model := classifier()).get_weights()
    with pytest.raises(errors.DamagedFileError):
        model.load_weights(path)
    assert_same(model.get_weights(), before)


@pytest.mark.parametrize(("rows", "units", "expected"), [(3, 2, [-1, 8, 7]), (4, 1, [-1, 3, 2, 1])])
def test_a_vocabulary_is_skipped_with_the_layer_that_reads_it(rows, units, expected, path):
    def make(tokens, rows, units):
        (lookup := layers.IntegerLookup()).adapt(np.array(tokens))
        return Sequential([Input((2,), dtype="int32"), lookup, layers.Embedding(rows, 2), layers.Dense(units)])

    make([1, 2, 3], 4, 2).save_weights(path)
    with pytest.warns(UserWarning, match="in part"):
        (model := make([7, 8], rows, units)).load_weights(path, skip_mismatch=True)
    assert model.layers[0].get_vocabulary() == expected


def test_a_file_from_keras_is_read_through_once(path, keras, monkeypatch):
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save_weights(path)
    passes = []
    monkeypatch.setattr("lamella.models.saving.durable.blocks", lambda file: passes.append(file) or ())
    Sequential([Input((2,)), layers.Dense(1)]).load_weights(path)
    assert len(passes) == 1


class Tagger(Model):
    """No wiring shows what its lookups feed."""

    def __init__(self, words, rows, units):
        super().__init__()
        self.words, self.tags = layers.IntegerLookup(vocabulary=words), layers.IntegerLookup(vocabulary=[0])
        self.word_table, self.tag_table = layers.Embedding(rows, 2), layers.Embedding(2, 2)
        self.head = layers.Dense(units)
        self(np.ones((1, 2), "int32"))

    def call(self, x):
        return self.head(self.word_table(self.words(x)) + self.tag_table(self.tags(x)))


def nested_tagger(words, rows, units):
    inner = Sequential([Input((2,), dtype="int32"), layers.Embedding(rows, 2), layers.Dense(units)])
    return Sequential([Input((2,), dtype="int32"), layers.IntegerLookup(vocabulary=words), inner])


@pytest.mark.parametrize("make", [Tagger, nested_tagger])
@pytest.mark.parametrize(("words", "units", "expected"), [([7, 8], 2, [7, 8]), ([7, 8, 9], 5, [1, 2, 3])])
def test_a_vocabulary_goes_with_its_table_where_no_wiring_joins_them(make, words, units, expected, path):
    make([1, 2, 3], 4, 2).save_weights(path)
    with pytest.warns(UserWarning, match="in part"):
        (model := make(words, len(words) + 1, units)).load_weights(path, skip_mismatch=True)
    lookup = next(layer for layer in model.layers if isinstance(layer, layers.IntegerLookup))
    assert lookup.get_vocabulary(False) == expected


def test_a_vocabulary_that_may_go_with_a_skipped_layer_or_a_loaded_one_is_refused(path):
    Tagger([1, 2, 3], 4, 2).save_weights(path)
    before = (model := Tagger([7], 2, 2)).get_weights()  # either table could be that of the words
    with pytest.raises(ValueError, match=r"another vocabulary for IntegerLookup.*would be skipped.*would be loaded"):
        model.load_weights(path, skip_mismatch=True)
    assert_same(model.get_weights(), before)
    assert model.words.get_vocabulary(False) == [7]
