"""Downloads, from a server that the tests start, of files that they make."""

import gzip
import hashlib
import importlib
import io
import pickle
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lamella import datasets
from lamella.errors import DamagedFileError
from lamella.models.datasets import public
from lamella.utils import get_file

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), "uint8")
LABELS = np.arange(6, dtype="uint8")
TEXTS = np.array([[1, 9, 2], [4], [7, 7, 3, 1], [2, 5], [12, 1], [3, 3, 3, 3, 8]], object)


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked += 1
            self.send_response(200 if self.path[1:] in server.files else 404)
            self.end_headers()
            self.wfile.write(server.files.get(self.path[1:], b""))

    def serve(name, data):
        server.files[name] = data
        monkeypatch.setitem(public.HASHES, name, hashlib.sha256(data).hexdigest())
        return public.ORIGIN + name

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.serve = {}, 0, serve
        monkeypatch.setattr(public, "ORIGIN", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("KERAS_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def tar(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, data in members.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def test_the_cache_is_checked(server, tmp_path):
    url, digest = server.serve("a.txt", b"right"), hashlib.md5(b"right").hexdigest()
    file = Path(get_file(origin=url, file_hash=digest))
    assert (get_file(origin=url), server.asked) == (str(tmp_path / "home/datasets/a.txt"), 1)
    file.write_text("cut")
    assert Path(get_file("a.txt", url, md5_hash=digest)).read_text() == "right"
    get_file(origin=url, force_download=True)
    assert server.asked == 3
    with pytest.raises(ValueError, match="does not match"):
        get_file("b.txt", url, file_hash="0" * 64)
    with pytest.raises(OSError, match="404"):
        get_file(origin=url + "x")
    with pytest.raises(ValueError, match="no folder"):
        get_file("../a.txt", url)
    assert list(file.parent.iterdir()) == [file]


def test_extraction_stays_in_its_folder(server, tmp_path):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("../b.txt", "b")
    folder = get_file("z.zip", server.serve("z.zip", buffer.getvalue()), extract=True)
    assert list(tmp_path.rglob("b.txt")) == [Path(folder, "b.txt")] and folder.endswith("z_extracted")
    folder = get_file(origin=server.serve("t.tgz", tar({"d/a.txt": b"a"})), untar=True)
    assert Path(folder, "d/a.txt").read_text() == "a"
    for name, data in {"out.tgz": tar({"../c.txt": b"c"}), "page.zip": b"<html>"}.items():
        with pytest.raises(DamagedFileError, match=name):
            get_file(origin=server.serve(name, data), extract=True)
    assert not list(tmp_path.rglob("c.txt"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mnist", {}),
        ("fashion_mnist", {}),
        ("cifar100", {"label_mode": "coarse"}),
        ("california_housing", {"seed": 1, "test_split": 0.4}),
        ("imdb", {"num_words": 10, "skip_top": 5}),
        ("imdb", {"num_words": 8, "maxlen": 4, "start_char": None, "oov_char": None, "index_from": 0}),
        ("reuters", {"num_words": 11, "maxlen": 6, "test_split": 0.5}),
    ],
)
def test_loaders_match_keras(keras, server, monkeypatch, name, options):
    grey, planes = IMAGES[:, :28, :28, 0], IMAGES.transpose(0, 3, 1, 2).reshape(6, -1)
    server.serve("mnist.npz", npz(x_train=grey, y_train=LABELS, x_test=grey[:2], y_test=LABELS[:2]))
    server.serve("imdb.npz", npz(x_train=TEXTS, y_train=LABELS, x_test=TEXTS[1:], y_test=LABELS[1:]))
    server.serve("reuters.npz", npz(x=TEXTS, y=LABELS))
    server.serve("california_housing.npz", npz(x=planes[:, :8], y=LABELS))
    batches = {}
    for part, member, count in ("train", "train", 6), ("t10k", "test", 2):
        server.serve(f"{part}-images-idx3-ubyte.gz", gzip.compress(bytes(16) + grey[:count].tobytes()))
        server.serve(f"{part}-labels-idx1-ubyte.gz", gzip.compress(bytes(8) + LABELS[:count].tobytes()))
        batch = {b"data": planes[:count], b"coarse_labels": list(range(count))}
        batches[f"cifar-100-python/{member}"] = pickle.dumps(batch, 4)
    server.serve("cifar-100-python.tar.gz", tar(batches))

    def local(fname, origin, file_hash, **others):  # Keras's loader gets its files from this server too
        assert HASHES[Path(origin).name] == file_hash and origin == ORIGIN + Path(origin).name
        return get_file(fname, public.ORIGIN + Path(origin).name, **others)

    ours, asked = getattr(datasets, name).load_data(**options), server.asked
    monkeypatch.setattr(module := importlib.import_module(f"keras.src.datasets.{name}"), "get_file", local)
    theirs = module.load_data(**options)
    assert server.asked == asked  # the cache is shared
    for a, b in zip(sum(ours, ()), sum(theirs, ()), strict=True):
        assert (a.dtype, a.tolist()) == (b.dtype, b.tolist())


HASHES, ORIGIN = dict(public.HASHES), public.ORIGIN


def test_cifar10_word_indices_and_the_rarest_word(server):
    members = {
        f"cifar/{name}": pickle.dumps({b"data": IMAGES[row].transpose(2, 0, 1).reshape(1, -1), b"labels": [row]})
        for name, row in {"data_batch_2": 1, "test_batch": 2, "data_batch_1": 0}.items()
    }
    server.serve("cifar-10-python.tar.gz", tar(members | {"cifar/readme.html": b""}))
    (x, y), (x_test, y_test) = datasets.cifar10.load_data()
    assert_array_equal(np.concatenate([x, x_test]), IMAGES[:3], strict=True)
    assert (y.tolist(), y_test.tolist()) == ([[0], [1]], [[2]])
    for name in "imdb", "reuters":
        server.serve(f"{name}_word_index.json", f'{{"{name}": 1}}'.encode())
        assert getattr(datasets, name).get_word_index() == {name: 1}
    server.serve("reuters.npz", npz(x=TEXTS, y=LABELS))
    assert [1, 15, 4] in datasets.reuters.load_data(test_split=0)[0][0].tolist()


def test_nothing_is_unpickled_before_its_checksum_matches(server, monkeypatch):
    monkeypatch.setattr(pickle, "load", lambda *args, **options: pytest.fail("unpickled"))
    server.files.update({"reuters.npz": npz(x=TEXTS, y=LABELS), "cifar-10-python.tar.gz": tar({"test_batch": b""})})
    for module in datasets.reuters, datasets.cifar10:
        with pytest.raises(ValueError, match="does not match"):
            module.load_data()
