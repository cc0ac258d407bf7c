"""A bookmark: where a `fit` was when a file was saved, and all that it needs from there besides the model's state."""

from __future__ import annotations

import copy
import json
import math
import random
import warnings
import zlib
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from lamella.core import tree
from lamella.core.device import is_array, to_host
from lamella.core.holder import assign_all
from lamella.core.naming import numbered
from lamella.core.precision import full_precision
from lamella.core.random import _global
from lamella.core.variable import Variable, trial
from lamella.models.callbacks import Callback
from lamella.models.data import Data
from lamella.models.sources import Block, Rows, Source, Stream
from lamella.optim.optimizer import Optimizer

if TYPE_CHECKING:
    from lamella.models.loop import Training

SAMPLED_ROWS = 64
"""So many rows, evenly spread, tell one array from another."""


def checksum(facts: Any = None, arrays: Iterable[Any] = ()) -> str:
    total = zlib.crc32(json.dumps(facts, default=str).encode())
    for array in arrays:
        total = zlib.crc32(np.ravel(to_host(array)).view("uint8").data, total)
    return f"{total:08x}"


def optimizers_of(model: Any) -> list[Optimizer]:
    return list(dict.fromkeys(x for layer in model._flatten_layers() for x in layer._parts(Optimizer)))


def _numbers(data: Data) -> Iterator[Any]:
    for array in data.named().values():
        yield from [array] if is_array(array) else [array.indices, array.values]  # sparse


def _outline(source: Source | None) -> Any:
    if not isinstance(source, Rows):
        return source and source.steps
    rows = np.linspace(0, source.rows - 1, SAMPLED_ROWS).astype(int) + source.first * source.stored
    samples = (x for row in sorted(set(rows.tolist())) for x in _numbers(source.data.take(slice(row, row + 1))))
    return source.rows, source.size, source.steps, checksum(None, samples)


def _options(optimizer: Optimizer) -> Any:
    """Without the rate, which changes, and with numbers alike before and after a file."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    public = {name: x for name, x in vars(optimizer).items() if name[0] != "_" and name not in ("name", "first_rate")}
    plain = {name: x if isinstance(x, str) else float(x) for name, x in public.items() if isinstance(x, Real | str)}
    return type(optimizer).__name__, sorted(plain.items())


def identity(training: Training) -> str:
    """Differs between fits that have other data, batches, losses or optimizers."""
    losses = [getattr(x, "name", None) for x in tree.flatten(training.model._compiled("fit").losses)]
    data = _outline(training.source), _outline(training.validation), bool(training.shuffle), not training.source.weigh
    return checksum([data, losses, list(map(_options, optimizers_of(training.model)))])


def _model_checksum(model: Any) -> str:
    """Differs once the model has been edited, frozen, trained or given another optimizer or rate."""
    variables = chain(model.weights, *(x.variables_for([]) for x in optimizers_of(model)))
    return checksum([x.trainable for x in model.weights], (x.storage() for x in variables))


def _row(block: Block, index: int) -> str:
    return checksum(None, _numbers(block._replace(rows=block.rows[index:][:1]).taken()))


def _loose_variables(model: Any, step: int) -> list[Variable]:
    """What a file of weights lacks, or what the start of an epoch would change if that epoch is under way."""
    found = tree.flatten([getattr(layer, "states", None) for layer in model._flatten_layers()])  # of stateful RNNs
    found += chain(*(x.variables_for([]) for x in optimizers_of(model) if step))
    return [x for x in found if isinstance(x, Variable)]


def _metric_variables(model: Any) -> dict[str, list[Variable]]:
    """By name and shapes, so that a metric that has been added or changed since starts afresh."""
    metrics, used = model.metrics + model._tracked_metrics(), Counter[str]()
    metrics += [use.metric for x in metrics for use in getattr(x, "uses", {}).values()]
    return {numbered(f"{x.name} {[v.shape for v in x.variables]}", used): x.variables for x in dict.fromkeys(metrics)}


def generators(training: Training) -> list[Any]:
    shuffler = training.generator.bit_generator
    return [random.getstate(), np.random.get_state(legacy=False), _global.state.numpy(), shuffler.state]


def _set_generators(training: Training, states: list[Any]) -> None:
    (version, words, spare), numpy_state, own, training.generator.bit_generator.state = states
    random.setstate((version, tuple(words), spare))
    np.random.set_state(numpy_state)
    _global.state.assign(own)


def _by_key(training: Training) -> dict[str, Callback]:
    """A callback's state goes only to one that watches and writes the same. The key does not give away a path."""
    used: Counter[str] = Counter()
    options = "monitor", "mode", "restore_best_weights", "filepath", "filename"
    return {
        numbered(checksum([type(x).__name__, *(getattr(x, name, None) for name in options)]), used): x
        for x in training.callbacks.callbacks
        if x._backed_up
    }


def _plain(value: Any) -> Any:
    """As data that a file can hold. A callback can log anything, and that must not make a save fail."""
    if isinstance(value, dict):
        return {str(key): _plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(x) for x in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    array = np.asarray(full_precision(value))
    return str(value) if array.dtype.kind not in "biuf" else array if array.ndim else array.item()


def note_first_step(training: Training, block: Block) -> None:
    """The first step builds what is lazy, which draws seeds. Going through the data alone would not."""
    training.origin |= {"row": _row(block, 0), "built": generators(training)}


def bookmark(training: Training, saver: Callback | None = None) -> Any:
    """`saver` is a callback that is inside its hook, so those after it have yet to hear of this epoch or batch."""
    if "row" not in training.origin:  # no step has been taken
        return None
    callbacks, keyed = training.callbacks.callbacks, _by_key(training)
    waiting = callbacks[callbacks.index(saver) + 1 :] if saver else []
    return _plain(
        {
            "fit": training.identity,
            "model": saver and _model_checksum(training.model),
            "weights": len(training.model.weights),
            "origin": training.origin,
            "place": training.place,
            "last_step": training.place[1] == training.source.steps,
            "taken": training.taken,
            "logs": training.logs,
            "row": _row(training.block, -1),
            "generators": generators(training),
            "variables": _loose_variables(training.model, training.place[1]),
            "metrics": _metric_variables(training.model) if training.place[1] else {},
            "callbacks": {key: x._get_backed_up() for key, x in keyed.items() if not (saver and x is training.history)},
            "waiting": [key for key, x in keyed.items() if x in waiting],
        }
    )


def continues(training: Training, mark: Any, initial_epoch: int) -> bool:
    """Whether this is the `fit` that wrote the checkpoint, from where that was. If so, the data is brought there."""
    epoch, step = mark["place"]
    if initial_epoch not in (epoch, epoch + mark["last_step"]) or not (initial_epoch or step):
        return False
    if any(isinstance(x, Stream) and isinstance(x.batches, Iterator) for x in (training.source, training.validation)):
        return False  # to compare its batches would use them up
    same = mark["fit"] == identity(training) and mark["model"] == _model_checksum(training.model)
    return same and replay(training, mark, anyway=False)


def _build(model: Any, batch: Block) -> None:
    """Makes the variables of the layers and the metrics, and learns nothing."""
    step = model._function("train")
    if not step.rehearse(1, batch.indices(), batch.data):  # compiled code needs no copy of the weights for it
        with trial():
            step.steps(1, batch.indices(), batch.data)


def replay(training: Training, mark: Any, anyway: bool) -> bool:
    """Goes through the data without training, since only so does a stream reach the state that it had.

    Gives False, and leaves `fit` at its own place, if the data turns out to be another, unless `anyway`.
    """
    origin, (epochs, steps), model = mark["origin"], mark["place"], training.model
    source, validation = copy.copy(training.source), copy.copy(training.validation)
    before, same = generators(training), None
    with ExitStack() as opened:
        try:
            _set_generators(training, origin["generators"])
            for epoch in range(max(origin["epoch"], 0), epochs + bool(steps)):
                blocks: Any = opened.enter_context(closing(source.begin()))
                left = steps if epoch == epochs else math.inf
                for block in blocks:
                    if same is None:
                        if not (same := _row(block, 0) == origin["row"]) and not anyway:
                            return False
                        if steps or not model.built or len(model.weights) != mark["weights"]:
                            _build(model, block._replace(rows=block.rows[: block.size]))
                        _set_generators(training, origin["built"])
                    if (cut := left * block.size) < len(block.rows) + block.size:
                        block, rest = block._replace(rows=block.rows[:cut]), block._replace(rows=block.rows[cut:])
                        blocks = chain([rest] if len(rest.rows) else [], blocks)
                        break
                    left -= math.ceil(len(block.rows) / block.size)
                if epoch < epochs:
                    source.end()
                    if isinstance(validation, Stream) and training.validates(epoch + 1):
                        deque(validation.begin(), 0)
                        validation.end()
        finally:
            _set_generators(training, before)
        if not (same and _row(block, -1) == mark["row"]):
            if isinstance(source, Rows) and not anyway:
                return False
            warnings.warn(
                "The batches differ from those before the interruption, so fit resumes, but not exactly. "
                "Seed them, or call `utils.set_random_seed` first.",
                stacklevel=6,
            )
        training.open.enter_context(opened.pop_all())
    training.source, training.validation, training.block = source, validation, block
    training.begun = blocks if steps else None
    return True


def restore(training: Training, mark: Any) -> None:
    """Follows the hooks that began `fit`, and the epoch if it is under way, since those start things afresh."""
    (epoch, step), logs = mark["place"], mark["logs"]
    assign_all("The resumed fit", _loose_variables(training.model, step), mark["variables"])
    for name, variables in _metric_variables(training.model).items():
        if name in mark["metrics"]:
            assign_all("The resumed fit", variables, mark["metrics"][name])
    _set_generators(training, mark["generators"])
    training.origin, training.place, training.taken, training.logs = mark["origin"], (epoch, step), mark["taken"], logs
    known = {key: x for key, x in _by_key(training).items() if key in mark["callbacks"]}
    for key, callback in known.items():
        callback._set_backed_up({name: mark["callbacks"][key][name] for name in callback._backed_up})
    for key, callback in known.items():
        if key in mark["waiting"] and step:
            callback.on_train_batch_end(step - 1, dict(logs))
        elif key in mark["waiting"]:
            callback._catch_up(epoch - 1, logs)
