"""Layers on strings. There are no string tensors, so these run in Python, on the data, before a model sees it."""

import re
import string
from collections.abc import Iterator
from typing import Any

import numpy as np

from lamella.core import tree
from lamella.core.convert import as_tensor
from lamella.core.device import to_host
from lamella.core.errors import DTypeError, ShapeError, require, require_count
from lamella.core.extras import optional
from lamella.core.graph.symbolic import KerasTensor
from lamella.core.state import current
from lamella.core.tensor import Tensor
from lamella.layers.preprocessing.categories import Encoding
from lamella.layers.preprocessing.lookup import Lookup

# Case, punctuation and white space are ASCII's, as in TensorFlow, so that vocabularies carry over.
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_STRIP = str.maketrans("", "", string.punctuation)
_STANDARDS: dict[Any, Any] = {
    "lower_and_strip_punctuation": _LOWER | _STRIP,
    "lower": _LOWER,
    "strip_punctuation": _STRIP,
    None: {},
}
_WORD = re.compile(r"\S+", re.ASCII)


def _words(text: str) -> list[str]:
    """`split` is faster, and agrees on printable text, whose only white space is the plain one."""
    return text.split() if text.isprintable() else _WORD.findall(text)


_SPLITS: dict[Any, Any] = {"whitespace": _words, "character": list, None: None}


def _bucket(text: str, count: int) -> int:
    return int(optional("farmhash", "hashing").fingerprint64(text) % count)


def _each(function: Any, values: Any, dtype: Any) -> Any:
    return np.fromiter(map(function, values.flat), dtype, values.size).reshape(values.shape)


class OnHost(Encoding):
    """A layer that takes lists, arrays and table columns, and cannot be traced."""

    def __call__(self, inputs: Any, training: Any = None) -> Any:
        first = next(iter(tree.flatten(inputs)), None)
        if isinstance(first, KerasTensor) or (current.trace and isinstance(first, Tensor)):
            raise self._in_graph()
        self.built = True
        return self.call(inputs)

    def _in_graph(self) -> Exception:
        return DTypeError(
            f"{self} was used inside a model or a compiled function, but it runs in Python: there are no string "
            "tensors.\nApply it to the data first, as in `model.fit(layer(texts), labels)`."
        )

    def _array(self, data: Any) -> Any:
        try:
            return np.asarray(data, object) if isinstance(data, list | tuple) else np.asarray(to_host(data))
        except NotImplementedError:  # a placeholder of `tf.data`'s `map`
            raise self._in_graph() from None

    def _text(self, item: Any) -> str:
        if isinstance(item, bytes):
            return item.decode(vars(self).get("encoding", "utf-8"))
        if not isinstance(item, str):
            raise DTypeError(
                f"{self} got {item!r:.60}, but expected str or bytes, in rows of equal length.\n"
                "Fill in missing values, as with `column.fillna('')`, and apply the layer to the data, outside a model."
            )
        return str(item)

    def _tokens(self, data: Any) -> Any:
        return _each(self._text, self._array(data), object)


class TextLookup(OnHost, Lookup):
    """A vocabulary of strings."""

    def _id(self, token: str) -> int:
        if (found := self._ids.get(token)) is not None:
            return found
        if not (count := self.num_oov_indices):
            raise self._unknown(token)
        return len(self._special) - count + (_bucket(token, count) if count > 1 else 0)


class StringLookup(TextLookup):
    """Maps strings to ids or, with `invert`, ids to a NumPy array of strings.

    >>> StringLookup(vocabulary=["a", "b"])(["b", "z"]).numpy()
    array([2, 0])
    """

    max_tokens: Any = None
    num_oov_indices: int = 1
    mask_token: Any = None
    oov_token: Any = "[UNK]"
    vocabulary: Any = None
    idf_weights: Any = None
    invert: bool = False
    output_mode: str = "int"
    pad_to_max_tokens: bool = False
    sparse: bool = False
    encoding: str = "utf-8"
    name: Any = None
    salt: Any = None

    def call(self, inputs: Any) -> Any:
        self._require_vocabulary()
        if not self.invert:
            return self._output(as_tensor(_each(self._id, self._tokens(inputs), "int64")))
        ids, size = np.asarray(inputs), self.vocabulary_size()
        require(ids.dtype.kind in "iu" or not ids.size, self, "inputs.dtype", ids.dtype.name, "integers to invert")
        return _each(lambda index: self.vocabulary[index] if 0 <= index < size else self.oov_token, ids, object)


class TextVectorization(TextLookup):
    """Standardizes each text, splits it, forms n-grams and looks them up. Id 0 is padding, and 1 an unknown token.

    Args:
        standardize: A name, None, or a function from a NumPy array of strings to another.
        split: "whitespace", "character", None, or a function from such an array to the tokens of each string.
        ngrams: The greatest length, or a tuple of lengths.

    >>> layer = TextVectorization()
    >>> layer.adapt(["The cat.", "the end"])
    >>> layer(["the big cat", "End!"]).numpy()
    array([[2, 1, 4],
           [3, 0, 0]])
    """

    max_tokens: Any = None
    standardize: Any = "lower_and_strip_punctuation"
    split: Any = "whitespace"
    ngrams: Any = None
    output_mode: str = "int"
    output_sequence_length: int | None = None
    pad_to_max_tokens: bool = False
    vocabulary: Any = None
    idf_weights: Any = None
    sparse: bool = False
    ragged: bool = False
    encoding: str = "utf-8"

    num_oov_indices, mask_token, oov_token, invert = 1, "", "[UNK]", False

    def __post_init__(self) -> None:
        super().__post_init__()
        for field, known in ("standardize", _STANDARDS), ("split", _SPLITS):
            value = getattr(self, field)
            require(callable(value) or value in known, self, field, value, f"a function or one of {tuple(known)}")
        widths: Any = [] if self.ngrams is None else np.ravel(self.ngrams)
        valid = all(hasattr(n, "__index__") and n > 0 for n in widths)
        require(valid, self, "ngrams", self.ngrams, "a positive integer, or a tuple of them")
        length = self.output_sequence_length
        valid = length is None or (hasattr(length, "__index__") and length > 0 and self.output_mode == "int")
        require(valid, self, "output_sequence_length", length, "None or, in 'int' mode, a positive integer")

    def adapt(self, data: Any, batch_size: int | None = None, steps: int | None = None) -> None:  # type: ignore[override]
        """Learns the vocabulary. `batch_size` cannot change the result."""
        super().adapt(data, steps)

    # Keras's has a lookup inside, which expects the same again.

    def save_assets(self, dir_path: str) -> None:
        super().save_assets(dir_path)
        super().save_assets(f"{dir_path}/_lookup_layer")

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if hasattr(store, "parent"):
            super().save_own_variables(store.parent.create_group("_lookup_layer/vars"))

    def _documents(self, batch: Any, whole: bool) -> Iterator[list[str]]:
        texts = self._tokens(batch)
        if texts.ndim > 2 or (self.split is not None and texts.shape[1:] not in ((), (1,))):
            raise ShapeError(
                f"{self} got strings of shape {texts.shape}, but expected (batch,) or (batch, 1).\n"
                "Pass one string for each sample or, for rows of tokens, set split=None."
            )
        single = self.split is None and texts.ndim < 2 and not whole  # one row of tokens
        texts = texts.reshape(1, texts.size) if single or not texts.ndim else texts
        for start in range(0, len(texts), 256):  # NumPy gives every string the room of the longest
            part = texts[start : start + 256]
            if callable(self.standardize):
                part = self._tokens(self.standardize(part.astype(str)))
            else:
                part = _each(lambda text: text.translate(_STANDARDS[self.standardize]), part, object)
            rows: Any
            if self.split is None:
                rows = part.reshape(len(part), -1).tolist()
            elif callable(self.split):
                rows = (self._tokens(row).tolist() for row in self.split(part.ravel().astype(str)))
            else:
                rows = map(_SPLITS[self.split], part.flat)
            yield from rows if self.ngrams is None else map(self._ngrams, rows)

    def _ngrams(self, words: list[str]) -> list[str]:
        widths = self.ngrams if np.ndim(self.ngrams) else range(1, self.ngrams + 1)
        return [" ".join(words[i : i + n]) for n in widths for i in range(len(words) - n + 1)]

    def call(self, inputs: Any) -> Any:
        self._require_vocabulary()
        texts, length = self._array(inputs), self.output_sequence_length
        rows = [list(map(self._id, document[:length])) for document in self._documents(texts, False)]
        ids = np.full((len(rows), length or max(map(len, rows), default=0)), self._ids[""], "int64")
        for row, found in zip(ids, rows, strict=True):
            row[: len(found)] = found
        single = texts.ndim < (2 if self.split is None else 1)
        if self.output_mode == "one_hot" and self.split is not None:  # a text of one token keeps its axis
            ids = ids[..., None]
        return self._output(as_tensor(ids[0] if single else ids))


class Hashing(OnHost):
    """Maps strings or integers to `num_bins` ids by FarmHash, with no vocabulary. `mask_value` alone gets id 0.

    >>> Hashing(3)(["A", "B", "C", "D", "E"]).numpy()
    array([1, 0, 1, 1, 2])
    """

    num_bins: int
    mask_value: Any = None
    salt: Any = None
    output_mode: str = "int"
    sparse: bool = False

    def __post_init__(self) -> None:
        vars(self)["dtype"] = self.dtype or ("int64" if self.output_mode == "int" else None)
        super().__post_init__()
        require_count(self, "num_bins", self.num_bins)

    def _text(self, item: Any) -> str:
        whole = isinstance(item, int | float | np.number) and float(item).is_integer()
        return str(int(item)) if whole else super()._text(item)

    def call(self, inputs: Any) -> Tensor:
        mask = None if self.mask_value is None or self.num_bins == 1 else self._text(self.mask_value)
        first = int(mask is not None)
        ids = _each(
            lambda x: 0 if x == mask else first + _bucket(x, self.num_bins - first), self._tokens(inputs), "int64"
        )
        return self._encode(
            as_tensor(ids, self.dtype if self.output_mode == "int" else None), self.num_bins, self.dtype
        )
