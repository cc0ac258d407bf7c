"""Vocabularies, and the layer that looks integers up in one."""

import copy
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from lamella.core import ops
from lamella.core import primitives as p
from lamella.core.convert import as_tensor
from lamella.core.dtypes import floatx, is_float
from lamella.core.errors import DTypeError, OutOfRangeError, require, require_count
from lamella.core.tensor import Tensor
from lamella.layers.preprocessing.adapting import batches, is_whole, require_data
from lamella.layers.preprocessing.categories import Encoding, count_up_to, refuse_when_run


class Lookup(Encoding):
    """Ids go to the mask token (in "int" mode), then to unknown tokens, then to the vocabulary, commonest first.

    The fields `vocabulary` and `idf_weights` always hold the present ones, so the config does too.
    """

    _modes = *Encoding._modes, "tf_idf"
    _untracked = *Encoding._untracked, "vocabulary", "idf_weights", "_ids"
    _saved_size = 0
    """The size in Keras's config, which gives the output's shape until the tokens have been read."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.max_tokens: Any
        self.num_oov_indices: int
        self.mask_token: Any
        self.oov_token: Any
        self.pad_to_max_tokens: bool
        self.invert: bool
        for field in "mask_token", "oov_token":  # NumPy's scalars cannot be written as JSON
            if isinstance(token := getattr(self, field), np.generic):
                setattr(self, field, token.item())
        count, most = self.num_oov_indices, self.max_tokens
        require_count(self, "num_oov_indices", count, 0)
        valid = not self.pad_to_max_tokens if most is None else most > max(len(self._special), 1)
        require(valid, self, "max_tokens", most, "more than 1 and than the special tokens; pad_to_max_tokens needs it")
        require(not self.invert or self.output_mode == "int", self, "output_mode", self.output_mode, "'int' to invert")
        self._ids: dict[Any, int] = {}
        vocabulary, weights = vars(self)["vocabulary"], vars(self)["idf_weights"]
        require(vocabulary is not None or weights is None, self, "vocabulary", None, "one, to go with idf_weights")
        if vocabulary is not None:
            self.set_vocabulary(vocabulary, weights)

    def _tokens(self, data: Any) -> Any:
        """The data as an array whose `tolist` gives tokens."""
        raise NotImplementedError

    def _documents(self, batch: Any, whole: bool) -> Iterable[list[Any]]:
        tokens = self._tokens(batch)
        rows = len(tokens) if tokens.ndim > 1 or (tokens.ndim and whole) else 1
        return tokens.reshape(rows, -1).tolist() if tokens.size else []

    @property
    def _special(self) -> list[Any]:
        masks = self.mask_token is not None and self.output_mode == "int"
        return [self.mask_token] * masks + [self.oov_token] * self.num_oov_indices

    def adapt(self, data: Any, steps: int | None = None) -> None:
        """Learns the vocabulary from an array, or from an iterable of batches. Of tied tokens, the greater is first."""
        counts: Counter[Any] = Counter()
        containing: Counter[Any] = Counter()
        total, weighted = 0, self.output_mode == "tf_idf"
        for batch in batches(self, data, steps):
            for document in self._documents(batch, is_whole(data)):
                total += 1
                counts.update(document)
                if weighted:
                    containing.update(set(document))
        found = counts.keys() - {self.mask_token, self.oov_token}
        require_data(self, found)
        tokens = sorted(sorted(found, reverse=True), key=counts.__getitem__, reverse=True)
        tokens = tokens[: self.max_tokens and self.max_tokens - len(self._special)]
        weights = np.log1p(total / (1 + np.array([containing[token] for token in tokens]))) if weighted else None
        self.set_vocabulary(tokens, weights)

    def set_vocabulary(self, vocabulary: Any, idf_weights: Any = None) -> None:
        """Takes tokens, or the path of a file with one on each line. They may begin with the special tokens."""
        if isinstance(vocabulary, str | os.PathLike):
            vocabulary = self._lines(Path(vocabulary).expanduser().read_text(self._file_encoding()))
            for line, token in enumerate(map(str, vocabulary), 1):
                expected = "no spaces at its end: remove them or, if they are meant, pass the tokens as a list"
                require(len(token) < 2 or token[-1] not in " \t", self, f"line {line} of the file", token, expected)
        given, special = self._tokens(vocabulary), self._special
        require(given.ndim == 1 and given.size, self, "vocabulary.shape", given.shape, "a list of at least one token")
        given = given.tolist()
        full = given if given[: len(special)] == special else special + given
        tokens = full[len(special) :]
        reserved = {self.mask_token, self.oov_token if self.invert else None}
        wrong = [token for token, count in Counter(tokens).items() if count > 1 or token in reserved]
        require(not wrong, self, "tokens", wrong[:5], f"each token once, and special ones only first, as {special}")
        require(
            len(full) <= (self.max_tokens or len(full)), self, "max_tokens", self.max_tokens, f"{len(full)} or more"
        )
        if self.output_mode == "tf_idf":
            shape = None if idf_weights is None else np.shape(idf_weights)
            require(shape == (len(given),), self, "idf_weights.shape", shape, f"({len(given)},), one for each token")
            weights = np.asarray(idf_weights, float)
            idf_weights = [weights.mean().item()] * (len(full) - len(given)) + weights.tolist()
        else:
            require(idf_weights is None, self, "output_mode", self.output_mode, "'tf_idf' with idf_weights")
        self.vocabulary: Any = full
        self._saved_size = 0
        self.idf_weights: Any = idf_weights
        self._ids = {token: index for index, token in enumerate(tokens, len(special))}
        if self.mask_token is not None:
            self._ids[self.mask_token] = 0 if self.output_mode == "int" else -1

    def _file_encoding(self) -> str:
        return str(vars(self).get("encoding", "utf-8"))

    def _lines(self, text: str) -> list[Any]:
        text = text.removeprefix("\ufeff").rstrip("\n")
        return text.split("\n") if text else []

    def get_vocabulary(self, include_special_tokens: bool = True) -> list[Any]:
        return list(self.vocabulary or self._special)[0 if include_special_tokens else len(self._special) :]

    def vocabulary_size(self) -> int:
        return len(self.vocabulary or self._special)

    def _learned(self) -> str | None:
        """What a weights file keeps, beside the variables."""
        return json.dumps([self._special, self.vocabulary, self.idf_weights]) if self.vocabulary else None

    def _relearn(self, learned: str) -> Callable[[], None]:
        special, vocabulary, weights = json.loads(learned)
        require(special == self._special, self, "special tokens", self._special, f"{special}, as in the weights file")
        copy.copy(self).set_vocabulary(vocabulary, weights)  # only to check it
        return lambda: self.set_vocabulary(vocabulary, weights)

    # Keras keeps the tokens in a file beside the weights, and their idf weights among them.

    def save_assets(self, dir_path: str) -> None:
        text = "\n".join(map(str, tokens := self.get_vocabulary()))
        if len(f"{text}\n".splitlines()) == len(tokens):  # Keras would misread a token with a line break
            Path(dir_path).mkdir(exist_ok=True)
            Path(dir_path, "vocabulary.txt").write_bytes(text.encode())

    def save_own_variables(self, store: Any) -> None:
        if self.idf_weights is not None:
            store["idf_weights"] = np.pad(self.idf_weights, (0, self._depth - len(self.idf_weights))).astype("float32")

    def _learned_by_keras(self, asset: bytes | None, store: Mapping[str, Any]) -> str | None:
        """What `_learned` would have been."""
        weighted = self.output_mode == "tf_idf"
        require(store.keys() <= ({"idf_weights"} if weighted else set()), self, "arrays", list(store), "fewer")
        tokens = self._lines(asset.decode().replace("\r\n", "\n")) if asset else self.vocabulary
        if not tokens or (asset and tokens == self._special) or not (asset or store):  # it was never adapted
            return None
        size = self._saved_size or len(tokens)
        require(len(tokens) == size, self, "a number of tokens", len(tokens), f"{size}. Does one hold a line break?")
        weights = np.ravel(store["idf_weights"])[:size].tolist() if store else None
        return json.dumps([self._special, tokens, weights])

    @classmethod
    def _construct(cls, config: Mapping[str, Any]) -> Self:
        layer = super()._construct({name: x for name, x in config.items() if name != "vocabulary_size"})
        size = config.get("vocabulary_size") or 0
        vars(layer)["_saved_size"] = size if size > len(layer._special) and not layer.vocabulary else 0
        return layer

    def _no_vocabulary(self, *_: Any) -> Exception:
        return ValueError(f"{self} has no vocabulary yet.\nCall `adapt` or `set_vocabulary` first.")

    def _require_vocabulary(self) -> None:
        if not self.vocabulary:
            raise self._no_vocabulary()

    def _unknown(self, token: Any) -> Exception:
        return OutOfRangeError(
            f"{self} got {token!r}, but expected a token of its vocabulary.\nAdd it, or set num_oov_indices=1."
        )

    @property
    def _depth(self) -> Any:
        return self.max_tokens if self.pad_to_max_tokens else self._saved_size or self.vocabulary_size()

    def _output(self, ids: Tensor) -> Any:
        depth = self._depth
        if self.output_mode != "tf_idf":
            return self._encode(ids, depth, "int64")
        return self._encode(ids, depth, floatx()) * np.pad(self.idf_weights, (0, depth - len(self.idf_weights)))


class IntegerLookup(Lookup):
    """Maps arbitrary integers to consecutive ids or, with `invert`, back. It compiles, so it can be part of a model.

    >>> IntegerLookup(vocabulary=[40, 7])([7, 8, 40]).numpy()
    array([2, 0, 1])
    """

    max_tokens: Any = None
    num_oov_indices: int = 1
    mask_token: Any = None
    oov_token: Any = -1
    vocabulary: Any = None
    vocabulary_dtype: str = "int64"
    idf_weights: Any = None
    invert: bool = False
    output_mode: str = "int"
    sparse: bool = False
    pad_to_max_tokens: bool = False
    oov_method: str = "floormod"
    salt: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.vocabulary_dtype == "int64", self, "vocabulary_dtype", self.vocabulary_dtype, "'int64'")
        require(self.oov_method == "floormod", self, "oov_method", self.oov_method, "'floormod'")

    def _fraction(self, value: Any) -> Exception:
        return DTypeError(f"{self} got {value}, but expected whole numbers.\nUse Discretization or StringLookup.")

    def _tokens(self, data: Any) -> Any:
        values = np.asarray(data)
        values = np.array(values.tolist()) if values.dtype == object else values
        if values.dtype.kind not in "biuf" or not np.all(np.isfinite(values) & (values == np.floor(values))):
            raise self._fraction(f"other values of dtype {values.dtype}")
        return values.astype("int64")

    def _lines(self, text: str) -> list[Any]:
        return [int(line) for line in super()._lines(text) if line.strip()]

    def call(self, inputs: Tensor) -> Any:
        x = as_tensor(inputs)
        if not self.vocabulary and (self.output_mode == "int" or self.pad_to_max_tokens or self._saved_size):
            refuse_when_run(x, self._no_vocabulary)  # the shape is known
            return self._encode(
                ops.cast(x, "int64"), self._depth, floatx() if self.output_mode == "tf_idf" else "int64"
            )
        self._require_vocabulary()
        if is_float(x.dtype):
            p.check(x == ops.floor(x), x, self._fraction)
        x = ops.cast(x, "int64")
        if self.invert:
            tokens = ops.gather(as_tensor(self.vocabulary, "int64"), x, 0)
            return ops.where((x >= 0) & (x < self.vocabulary_size()), tokens, self.oov_token)
        keys, ids = np.array(sorted(self._ids.items()), "int64").reshape(-1, 2).T
        at = count_up_to(x, keys) - 1
        known = ops.gather(as_tensor(keys), at, 0) == x
        if not self.num_oov_indices:
            p.check(known, x, self._unknown)
        bucket = len(self._special) - self.num_oov_indices + x % max(self.num_oov_indices, 1)
        return self._output(ops.where(known, ops.gather(as_tensor(ids), at, 0), bucket))
