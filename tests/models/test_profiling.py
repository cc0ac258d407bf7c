"""`profile`: whose each kernel is. No test depends on how long one takes."""

import pytest

import lamella
from lamella import layers
from lamella.core.dims import product, resolve
from lamella.core.ledger import Ledger
from lamella.core.state import current
from lamella.models import profiling
from tests.helpers import assert_same, floats

pytestmark = pytest.mark.cpu


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(profiling, "SECONDS", 0)
    head = lamella.Sequential(
        [layers.Dense(7, "relu", name="hidden"), layers.Dropout(0.5), layers.Dense(1)], name="head"
    )
    model = lamella.Sequential([lamella.Input((5, 3)), layers.SimpleRNN(11, name="rnn"), head])
    model.compile("adam", "mse")
    return model


def test_shares_sum_to_one_and_nothing_changes(model):
    x, y = floats(50, 5, 3), floats(50, 1)
    model.fit(x, y, verbose=0)
    before = [variable.numpy() for variable in model.variables + model.optimizer.variables]
    shares = model.profile(x, y)
    assert {"rnn", "head/hidden", "head/dropout", "optimizer", "loss and metrics"} <= shares.keys()
    assert sum(shares.values()) == pytest.approx(1)
    assert list(shares.values()) == sorted(shares.values(), reverse=True)
    assert_same(model.variables + model.optimizer.variables, before)
    assert "call" not in vars(model.layers[0])


def test_products_forward_and_backward_are_charged_to_their_layer(model, monkeypatch):
    from lamella.core.compiler.cpu.executable import Executable

    work, frame = {}, Executable.frame

    def counting(self):
        assert isinstance(current.ledger, Ledger)
        for kernel in (x for x in self.kernels if x.factors):
            size = resolve(product((kernel.axes | kernel.reduced).values()), {"batch": 1, "count": 1})
            work.setdefault(current.ledger.owner(kernel.born), []).append(size)
        return frame(self)

    monkeypatch.setattr(Executable, "frame", counting)
    model.profile(floats(50, 5, 3), floats(50, 1))
    assert work["head/hidden"] == [11 * 7] * 3
    assert {3 * 11, 11 * 11, 5 * 3 * 11, 5 * 11 * 11} == set(work["rnn"])


def test_an_eager_model_is_refused(model):
    model.run_eagerly = True
    with pytest.raises(ValueError, match="runs eagerly"):
        model.profile(floats(4, 5, 3), floats(4, 1))
