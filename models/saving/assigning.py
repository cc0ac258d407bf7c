"""Giving a model what a file holds: all of it or, if anything does not fit, none."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lamella.core.errors import DamagedFileError, ShapeError
from lamella.core.holder import Holder
from lamella.core.random import SeedGenerator
from lamella.core.variable import Variable, transaction
from lamella.layers.layer import Layer
from lamella.layers.preprocessing.lookup import Lookup
from lamella.models.model import Model
from lamella.models.saving.arrays import fill, read_arrays, read_store
from lamella.models.saving.durable import uninterrupted
from lamella.models.saving.optimizers import optimizer_state
from lamella.models.saving.vocabularies import keeps_vocabulary
from lamella.optim.optimizer import Optimizer


def require_built(model: Model, action: str) -> None:
    parts_built = all(layer.built or isinstance(layer, Lookup) for layer in model.layers)
    if model.built and parts_built:
        return
    needs_no_call = parts_built and type(model).build is Model.build  # as a GAN, whose step calls only its parts
    if not (model.weights and (model.built or needs_no_call)):
        raise ValueError(f"{model} has no weights to {action} yet.\nCall it on some data, or call `build`, first.")


class Load:
    """Gathers checked data sets, and reads each straight into its variable only when nothing is left to refuse.

    So there is never a second copy of the weights.
    """

    def __init__(self, model: Model, path: Path, skip_mismatch: bool, assets: Mapping[str, Callable[[], bytes]]):
        self.model, self.path, self.skip_mismatch, self.assets = model, path, skip_mismatch, assets
        self.values: dict[Variable, Any] = {}
        self.updates: dict[Any, Callable[[], object]] = {}
        self.skipped: dict[Any, str] = {}

    def run(
        self,
        holders: Mapping[str, Holder],
        stored: Mapping[Holder, Any],
        surplus: Sequence[str],
        state: Mapping[Variable, Any],
    ) -> None:
        """`stored` has each holder's data sets by name, and `state` further values that belong to training."""
        own_ways = {}
        for name, holder in holders.items():
            group, where = stored.get(holder, {}), f"{name!r} in {self.path}"
            if not isinstance(holder, Optimizer):
                self._attempt(holder, partial(self._gather, holder, group, name, where))
            if _loads_itself(holder) or hasattr(holder, "load_assets"):
                own_ways[holder] = partial(self._load_own, holder, group, name)
        if surplus and not self.skip_mismatch:
            raise ShapeError(
                f"{self.path} has weights at {surplus[0]!r}, but {self.model} has no layer for them.\n"
                "Build the model that saved them, or pass skip_mismatch=True."
            )
        self.skipped |= {name: f"The model has no layer for the weights at {name!r}." for name in surplus}
        with uninterrupted():
            with transaction():  # these alone can still fail, so they go first
                for holder, load in own_ways.items():
                    self._attempt(holder, load)
                if self.skipped:  # slots might go to the wrong weights
                    self._keep_vocabularies()
                    listed = "".join(f"\n- {line}" for line in self.skipped.values())
                    warnings.warn(f"{self.path} was loaded in part, with no optimizer's state:{listed}", stacklevel=6)
                else:
                    self.values |= state
                    for name, x in holders.items():
                        if isinstance(x, Optimizer) and stored.get(x):
                            self.values |= optimizer_state(self.model, x, stored[x], f"{name!r} in {self.path}")
            self._commit()

    def _attempt(self, holder: Holder, action: Callable[[], None]) -> None:
        try:
            with transaction():
                action()
        except (ValueError, KeyError) as error:
            if isinstance(error, DamagedFileError) or (isinstance(holder, Layer) and not self.skip_mismatch):
                raise
            if isinstance(holder, Layer):  # a metric may start afresh
                self.skipped[holder] = f"{holder} was left as it is: {str(error).splitlines()[0]}"

    def _keep_vocabularies(self) -> None:
        for x in [x for x in self.updates if isinstance(x, Lookup) and x.get_vocabulary(False)]:
            if keeps_vocabulary(self.model, x, self.skipped, self.path):
                del self.updates[x]
                self.skipped[x] = f"{x} was left as it is, like the layer that it feeds."

    def _gather(self, holder: Any, group: Any, name: str, where: str) -> None:
        attributes, values = getattr(group, "attrs", {}), {}
        if not _loads_itself(holder) and not isinstance(holder, Lookup):
            values = read_arrays(holder, holder._own_variables(), group, where)
        states = [generator.state for generator in holder._parts(SeedGenerator)]
        if states and np.shape(seeds := attributes.get("seeds", ())) == (len(states), 2):
            values |= dict(zip(states, np.asarray(seeds, "uint32"), strict=True))
        if hasattr(holder, "_relearn"):
            learned = attributes.get("learned")
            if not learned and isinstance(holder, Lookup):
                read = self.assets.get(f"{name.removesuffix('vars')}vocabulary.txt")
                learned = holder._learned_by_keras(read() if read else None, read_store(group))
            if learned and learned != holder._learned():
                self.updates[holder] = holder._relearn(learned)
        self.values |= values

    def _load_own(self, layer: Any, group: Any, name: str) -> None:
        if _loads_itself(layer):
            layer.load_own_variables(read_store(group))
        prefix = name.removesuffix("vars")
        if hasattr(layer, "load_assets") and (files := [x for x in self.assets if x.startswith(prefix)]):
            with TemporaryDirectory() as folder:
                for file in files:
                    target = Path(folder, file.removeprefix(prefix))
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.write_bytes(self.assets[file]())
                layer.load_assets(folder)

    def _commit(self) -> None:
        try:
            for variable, value in self.values.items():
                fill(variable, value)
        except OSError as error:
            raise DamagedFileError(
                f"{self.path} was checked, and then failed or changed while it was read: {error}.\n"
                f"{self.model} now holds only some of its weights. Load again."
            ) from error
        for update in self.updates.values():
            update()


def _loads_itself(holder: object) -> bool:
    return isinstance(holder, Layer) and type(holder).load_own_variables is not Layer.load_own_variables
