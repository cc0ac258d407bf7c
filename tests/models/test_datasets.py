import itertools
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import lamella
from lamella import utils
from lamella.errors import DamagedFileError
from lamella.models.datasets.dataset import Dataset

PIXELS = np.random.default_rng(0).integers(0, 256, (9, 14, 3), "uint8")
GREY = PIXELS[..., 0]
RAGGED = [[1, 2, 3], [], [4], [5, 6, 7, 8]]


def numbers(count=7):
    return Dataset(lambda: range(count), count, ["a"])


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda d: d.skip(2).take(3), [2, 3, 4]),
        (lambda d: d.skip(9), []),
        (lambda d: d.take(2).repeat(2).prefetch(), [0, 1, 0, 1]),
        (lambda d: d.batch(3).cache(), [[0, 1, 2], [3, 4, 5], [6]]),
        (lambda d: d.batch(3, True).map(lambda x: lamella.ops.sum(x)), [3, 12]),
        (lambda d: d.take(2).map(lambda x: (x, {"y": 2 * x})).batch(2).map(lambda x, y: x + y["y"]), [[0, 3]]),
        (lambda d: d.take(-1).shuffle(1).take(2), [0, 1]),
    ],
)
def test_methods_keep_the_length_and_can_be_repeated(make, expected):
    dataset = make(numbers())
    for _ in range(2):
        assert [np.asarray(x).tolist() for x in dataset] == expected
    assert (len(dataset), dataset.class_names) == (len(expected), ["a"])


def test_unknown_lengths():
    assert list(numbers().batch(3).unbatch()) == list(range(7))
    assert list(itertools.islice(numbers(2).repeat(), 5)) == [0, 1, 0, 1, 0]
    assert list(numbers(0).repeat()) == []
    with pytest.raises(TypeError, match="endless"):
        len(numbers().repeat())


def test_shuffle_cache_and_prefetch():
    shuffled, fixed = numbers(30).shuffle(8, seed=1), numbers(30).shuffle(8, 1, False)
    first, second = list(shuffled), list(shuffled)
    assert sorted(first) == list(range(30)) and second != first == list(fixed) == list(fixed)
    threads = []
    cached = numbers().map(lambda x: threads.append(threading.current_thread()) or np.ones(1)).cache()
    next(iter(cached))
    doubled = cached.map(lambda x: np.multiply(x, 2, out=x)).prefetch(1)
    assert sum(doubled) == sum(doubled) == 14
    assert len(threads) == 8 and threads[-1] is not threads[0]
    with pytest.raises(ZeroDivisionError):
        list(numbers().map(lambda x: 1 / (x - 3)).prefetch())


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("pad_sequences", (RAGGED,)),
        ("pad_sequences", (RAGGED, 2, "float32", "post", "post", -1)),
        ("pad_sequences", ([[[1, 2]], [], [[3, 4], [5, 6]]], 3)),
        ("pad_sequences", ([["a", "bb"], ["c"]], None, object, "pre", "pre", "-")),
        ("normalize", (np.array([[3.0, -4], [0, 0]]),)),
        ("normalize", (PIXELS, 1, 1)),
        ("img_to_array", (GREY,)),
        ("img_to_array", (PIXELS, "channels_first", "int32")),
        ("array_to_img", (PIXELS / 7 - 3,)),
        ("array_to_img", (GREY[None] * 4.0, "channels_first", False)),
    ],
)
def test_array_utilities_match_keras(keras, name, args):
    ours, theirs = (np.asarray(getattr(x.utils, name)(*args)) for x in (lamella, keras))
    assert_array_equal(ours, theirs, strict=True)


def test_normalize_a_tensor(run):
    assert_allclose(run(utils.normalize, np.float32([[3, -4], [0, 0]])), [[0.6, -0.8], [0, 0]], 1e-6)


@pytest.mark.parametrize(
    "args", [(), ("grayscale", (4, 5)), ("rgba", (20, 7), "bicubic"), ("rgb", (6, 6), "bilinear", True)]
)
def test_load_img_matches_keras(keras, tmp_path, args):
    utils.save_img(file := tmp_path / "a.png", PIXELS, scale=False)
    assert_array_equal(utils.load_img(file, *args), keras.utils.load_img(file, *args))
    utils.save_img(tmp_path / "a.JPG", utils.img_to_array(utils.load_img(file, *args)))
    assert Image.open(tmp_path / "a.JPG").format == "JPEG"


def test_windows():
    data = np.arange(20)
    dataset = utils.timeseries_dataset_from_array(data, -data[:13], 3, 4, 2, 2, start_index=1, end_index=20)
    assert [(x.tolist(), y.tolist()) for x, y in dataset] == [([[1, 3, 5], [5, 7, 9]], [-1, -5]), ([[9, 11, 13]], [-9])]
    single = utils.timeseries_dataset_from_array(data, data, 2, batch_size=None, shuffle=True)
    starts = [y for x, y in single if x[0] == y]
    assert starts != sorted(starts) == list(range(len(single))) == list(range(19))


def test_batches_have_numpy_as_in_tf_data():
    dataset = utils.timeseries_dataset_from_array(np.arange(5.0), np.arange(5), 2).cache().prefetch()
    for x, y in dataset.take(1):
        assert type(x.numpy()) is type(y.numpy()) is np.ndarray
        assert (x[1].numpy().tolist(), (x + 1).numpy()[0].tolist(), round(y.max()), y[2]) == ([1, 2], [1, 2], 3, 2)
        assert lamella.ops.sum(x).numpy() == 16
    assert [type(x) for x in next(dataset.as_numpy_iterator())] == [np.ndarray] * 2


def read(folder, **options):
    options = {"image_size": GREY.shape, "shuffle": False, "verbose": False} | options
    return utils.image_dataset_from_directory(folder, **options)


def test_an_untidy_image_folder_reads_as_a_clean_one(tmp_path):
    for name in "e\u0301te\u0301/deep", "f", ".ipynb_checkpoints", "__MACOSX", "f/.thumbnails":
        (tmp_path / name).mkdir(parents=True)
    for name in "f/._a.png", "f/Thumbs.db", "f/.thumbnails/a.png", ".DS_Store":
        (tmp_path / name).write_bytes(b"\0")
    grey, exif = Image.fromarray(GREY), Image.Exif()
    exif[0x0112] = 6
    grey.save(tmp_path / "e\u0301te\u0301/deep/ü.PNG")
    grey.convert("P").save(tmp_path / "f/palette.png", transparency=bytes(range(256)))
    grey.rotate(90, expand=True).save(tmp_path / "f/turned.png", exif=exif)
    Image.fromarray(GREY.astype("uint16") * 257).save(tmp_path / "f/16.png")
    for name, mode in {"a.png": "RGBA", "b.png": "LA", "c.Bmp": "RGB", "d.gif": "L", "e.tiff": "CMYK"}.items():
        grey.convert(mode).save(tmp_path / "f" / name)
    for mode, channels in ("rgb", 3), ("grayscale", 1):
        ((x, y),) = dataset = read(tmp_path, color_mode=mode)
        assert_array_equal(x, np.broadcast_to(GREY[..., None], (9, 9, 14, channels)).astype("float32"), strict=True)
        assert (dataset.class_names, y.tolist()) == (["f", "été"], [0] * 8 + [1])
    (tmp_path / "f/cut.png").write_bytes((tmp_path / "f/a.png").read_bytes()[:99])
    with pytest.raises(DamagedFileError, match=r"cut\.png"):
        list(read(tmp_path))


@pytest.fixture
def folder(tmp_path):
    for index in range(7):
        (path := tmp_path / "ab"[index % 2] / f"{index}.png").parent.mkdir(exist_ok=True)
        Image.fromarray(np.roll(PIXELS, index)).save(path)
        path.with_suffix(".txt").write_text(f"text {index}")
    return tmp_path


SPLIT = {"validation_split": 0.3, "seed": 4, "shuffle": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"image_size": (5, 20), "label_mode": "categorical", "class_names": ["b", "a"]},
        {"image_size": 6, "crop_to_aspect_ratio": True, "label_mode": "binary"},
        {"image_size": (11, 8), "pad_to_aspect_ratio": True, "data_format": "channels_first"},
        {"image_size": (4, 5), "interpolation": "nearest", "labels": [0, 1, 2, 0, 1, 2, 0], "color_mode": "rgba"},
        {"image_size": 5, "subset": "both", **SPLIT},
    ],
)
def test_image_folders_match_keras(keras, folder, options):
    pytest.importorskip("tensorflow")
    ours, theirs = (
        x.utils.image_dataset_from_directory(folder, **{"shuffle": False} | options) for x in (lamella, keras)
    )
    ours, theirs = (ours[1], theirs[1]) if "subset" in options else (ours, theirs)
    assert (ours.class_names, ours.file_paths) == (theirs.class_names, theirs.file_paths)
    for a, b in zip(*ours, *theirs.as_numpy_iterator(), strict=True):
        assert_allclose(a, b, atol=2e-3)


def test_subsets_are_disjoint_and_keep_their_labels(folder):
    training, validation = utils.text_dataset_from_directory(folder, label_mode="binary", subset="both", **SPLIT)
    alone = utils.text_dataset_from_directory(folder, subset="validation", **SPLIT)
    assert alone.file_paths == validation.file_paths and len(alone.file_paths) == 2
    pairs = sorted((x, y.item()) for part in (training, validation) for x, y in part.unbatch())
    assert pairs == [(f"text {index}", index % 2) for index in range(7)]


def test_images_are_cropped_and_padded(folder):
    assert_array_equal(next(iter(read(folder, image_size=9, crop_to_aspect_ratio=True)))[0][0], PIXELS[:, 2:11])
    padded = next(iter(read(folder, labels=None, image_size=14, pad_to_aspect_ratio=True, batch_size=None)))
    assert_array_equal(padded, np.pad(PIXELS, [(2, 3), (0, 0), (0, 0)]))


def test_untidy_texts(tmp_path):
    text = "café\nnaïve"
    for name, data in {"a.txt": text.encode(), "b.TXT": text.replace("\n", "\r\n").encode("utf-8-sig")}.items():
        (tmp_path / name).write_bytes(data)
    assert next(iter(utils.text_dataset_from_directory(tmp_path, None, max_length=8))).tolist() == [text[:8]] * 2
    for data in text.encode("cp1252"), "plain".encode("utf-16-le"):
        (tmp_path / "c.txt").write_bytes(data)
        with pytest.raises(DamagedFileError, match=r"c\.txt"):
            list(utils.text_dataset_from_directory(tmp_path, None))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: read(x / "a"), "labels=None"),
        (lambda x: read(x, class_names=["c"]), "class folder 'c'"),
        (lambda x: read(x, labels=[0]), "7, one for each file"),
        (lambda x: read(x, labels=[1, 2] * 3 + [1], label_mode="categorical"), "numbered from 0"),
        (lambda x: read(x, validation_split=0.2, subset="training", shuffle=True), "seed=None"),
        (lambda x: read(x, validation_split=0.1, subset="both"), "holds out some"),
        (lambda x: read(x, subset="training"), "validation_split=None"),
        (lambda x: read(x, interpolation="best"), "best"),
        (lambda x: utils.pad_sequences([[1], [0.5]]), "fractions in row 1"),
        (lambda x: utils.pad_sequences([1, 2]), "row 0"),
        (lambda x: utils.timeseries_dataset_from_array(np.arange(5), None, 6), "the 6 that one window spans"),
    ],
)
def test_bad_arguments(folder, call, message):
    with pytest.raises(ValueError, match=message):
        call(folder)
