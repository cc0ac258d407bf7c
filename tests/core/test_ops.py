import inspect

import numpy as np
import pytest

import lamella
from lamella import errors, ops, tree
from lamella.core import primitives
from lamella.core.compiler.program import Program
from lamella.core.dims import BATCH
from lamella.core.graph import scan
from lamella.core.tensor import Op, Spec
from tests.core import op_table, test_control_flow
from tests.core.op_table import CASES
from tests.helpers import assert_close, floats

FLOAT_CASES = {name: case for name, case in CASES.items() if case.kind == "float"}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_numpy(case, run):
    inputs = case.sample("float32")
    assert_close(run(case.op, *inputs, batched=1), case.reference(*inputs))


def projected(case):
    def total(*inputs):
        results = [ops.cast(y, "float64") for y in tree.flatten(case.op(*inputs))]
        return sum(ops.sum(ops.tanh(0.1 * y + 0.3 * i)) for i, y in enumerate(results, 1))

    return total


@pytest.mark.parametrize("case", FLOAT_CASES.values(), ids=FLOAT_CASES)
def test_gradient_matches_finite_differences(case):
    inputs = case.sample("float64")
    lamella.check_gradients(case.op, inputs, compiled=False)  # below, compiled for any batch size
    both = lamella.value_and_grad(projected(case), range(len(inputs)))
    assert_close(lamella.jit(both, batched=1)(*inputs), both(*inputs), 1e-11)


def test_every_primitive_is_in_the_table():
    def kinds(graph):
        for node in graph.nodes:
            yield node.op if isinstance(node.op, primitives.Elementwise) else type(node.op)
            yield from kinds(node.op.body) if isinstance(node.op, scan.Scan) else ()

    used = set()
    for case in CASES.values():
        inputs = case.sample("float64")
        function = lamella.grad(projected(case)) if case.kind == "float" else case.op
        for rows in BATCH, len(inputs[0]):
            specs = [Spec((rows, *x.shape[1:]) if x is inputs[0] else x.shape, str(x.dtype)) for x in inputs]
            try:
                graph = Program(lambda xs, f=function, c=case: (f(*xs), c.op(*xs)), specs, 0).job.graph
            except lamella.core.errors.NeedsSize:
                continue
            used.update(kinds(graph))
            break

    declared = {x for x in vars(primitives).values() if isinstance(x, primitives.Elementwise)}
    declared |= {
        x for module in (primitives, scan) for x in vars(module).values() if inspect.isclass(x) and issubclass(x, Op)
    }
    abstract = {Op, primitives.Elementwise, primitives.View, primitives.Product, primitives.Several}
    tested_apart = {primitives.THREEFRY, primitives.Read, primitives.Eigenvectors, primitives.Saved}
    assert declared - used == abstract | tested_apart | {primitives.AllReduce}


def test_every_public_op_is_in_the_table():
    source = inspect.getsource(op_table) + inspect.getsource(test_control_flow)
    in_table = {name.partition("-")[0] for name in CASES}
    missing = {name for name in ops.__all__ if name not in in_table and f"ops.{name}(" not in source}
    missing -= {name for name in missing if inspect.ismodule(getattr(ops, name))}
    assert missing == {"convert_to_numpy", "convert_to_tensor", "is_tensor"}


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        (np.float32([1]), 2.5, "float32"),
        (np.float32([1]), np.float64([1]), "float32"),
        (np.float64([1]), 2.5, "float64"),
        (np.int32([1]), 2.5, "float32"),
        (np.int64([1]), np.float32([1]), "float32"),
        (np.uint8([1]), 2, "uint8"),
        (np.uint8([1]), 300, "int32"),
        (np.uint8([1]), np.int8([1]), "int16"),
        ([True], 2, "int32"),
        ([1], 2**40, "int64"),
    ],
)
def test_result_types(a, b, dtype):
    result = ops.convert_to_tensor(a) + b
    assert result.dtype == dtype
    assert ops.convert_to_numpy(result) == np.add(a, b, dtype="float64")


def test_python_floats_keep_their_precision_in_float64():
    x = ops.convert_to_tensor(np.float64([1]))
    assert (x * 0.1).item() == (x * [0.1]).item() == 0.1


def test_a_tensor_shares_nothing_with_arrays():
    array = np.zeros(3)
    tensor = ops.convert_to_tensor(array)
    array[0] = tensor.numpy()[1] = 1
    assert ops.is_tensor(tensor)
    assert not tensor.numpy().any()


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x + x.T, errors.ShapeError, r"add got shapes \(3, 5\) and \(5, 3\)"),
        (lambda x: x @ x, errors.ShapeError, r"matmul got shapes \(3, 5\) and \(3, 5\)"),
        (lambda x: ops.reshape(x, (-1, 4)), errors.ShapeError, "do not fill"),
        (lambda x: ops.sum(x, 2), errors.ShapeError, "axis=2"),
        (lambda x: ops.max(x[:0], 0), errors.ShapeError, "max got shape"),
        (lambda x: x[3], errors.OutOfRangeError, "Index 3"),
        (lambda x: ops.take(x, ops.argmax(x) * 0 + 5, 1), errors.OutOfRangeError, "index 5, but expected .* -5 to 4"),
        (lambda x: ops.take(x, x), errors.DTypeError, "expected integers"),
        (lambda x: x & x, errors.DTypeError, "bitwise_and got float32"),
        (lambda x: ops.cast(x, "float8"), errors.DTypeError, "float8"),
        (lambda x: ops.scan(lambda c, r: (r, r), 0.0, x), errors.ShapeError, "carry"),
    ],
)
def test_bad_input(function, error, message, run):
    with pytest.raises(error, match=message):
        run(function, floats(3, 5), batched=1)
