"""ONNX Runtime computes from an exported file what lamella computes eagerly."""

import inspect
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import lamella
from benchmarks import workloads
from lamella import Input, InputSpec, Model, Sequential, errors, layers, ops, tree
from lamella.core import primitives as p
from lamella.core.graph import scan
from lamella.core.tensor import Op
from lamella.models.exporting import file, rules
from tests.core.op_table import CASES
from tests.helpers import assert_close, assert_same, floats
from tests.models.test_round_trips import OWN, SHARED, around

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
runtime.set_default_logger_severity(4)
Refused = runtime.capi.onnxruntime_pybind11_state.Fail, runtime.capi.onnxruntime_pybind11_state.RuntimeException


class Applies(Model):
    built = True

    def __init__(self, function):
        super().__init__(autocast=False)
        self.function = function

    def call(self, *inputs):
        return self.function(*inputs)


class File:
    def __init__(self, path):
        onnx.checker.check_model(path, full_check=True)
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1
        self.graph, self.session = onnx.load(path).graph, runtime.InferenceSession(path, options)
        self.inputs = {x.name: x.shape for x in self.session.get_inputs()}
        self.outputs = [y.name for y in self.session.get_outputs()]

    def __call__(self, *inputs):
        return self.session.run(None, dict(zip(self.inputs, tree.flatten(inputs), strict=True)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def exported(path):
    def exported(model, signature=None, **options):
        model = model if isinstance(model, Model) else Applies(model)
        model.export(path, format="onnx", input_signature=signature, **options)
        return File(path)

    return exported


def free(*shape, dtype="float32"):
    return InputSpec(dtype, shape)


def assert_agree(run, function, *inputs, tolerance=2e-5):
    expected = [np.asarray(y) for y in tree.flatten(function(*tree.map_structure(ops.array, inputs)))]
    actual = run(*inputs)
    assert [y.dtype for y in actual] == [y.dtype for y in expected]
    assert_close(actual, expected, tolerance)


def shaken(model):
    """Weights that start as zeros or ones would hide mistakes."""
    for seed, weight in enumerate(model.weights):
        if weight.dtype == "float32":
            weight.assign_add(0.05 * floats(*weight.shape, seed=seed))
    return model


@pytest.mark.parametrize("name", "tabular maxout convnet resnet stacked_lstm forecaster neural_gpu transformer".split())
def test_the_benchmark_models(name, exported):
    job = getattr(workloads, name)(lamella)
    for layer in job.model.layers:
        for update, _, _ in getattr(layer, "convs", ()):  # or the Neural GPU would forget its input
            update.bias.assign_add(3)
    run = exported(shaken(job.model), [job.x[:2]])
    assert np.ptp(run(job.x[:5])[0], axis=0).max() > 1e-3
    for rows in 1, 5:
        assert_agree(run, job.model, job.x[:rows])
    kinds = {node.op_type for node in run.graph.node}
    assert ("Conv" in kinds) == (name in ("convnet", "resnet"))
    assert ("Loop" in kinds) == (name in ("stacked_lstm", "forecaster", "neural_gpu"))


@pytest.mark.parametrize("name", SHARED | OWN)
def test_each_layer(name, exported):
    model, x = around(lamella, {name: (SHARED | OWN)[name]})
    assert_agree(exported(shaken(model)), partial(model, training=False), [part[[1, 0, 1]] for part in x])


@pytest.mark.parametrize("name", CASES)
def test_each_op_and_its_gradient(name, exported):
    case = CASES[name]

    def function(*xs):
        if case.kind != "float":
            return case.op(*xs)
        return case.op(*xs), lamella.grad(total, range(len(xs)))(*xs)

    def total(*xs):
        return sum(ops.sum(ops.tanh(0.1 * ops.cast(y, "float32"))) for y in tree.flatten(case.op(*xs)))

    inputs = case.sample("float32")
    fixed = [InputSpec(x.dtype, x.shape) for x in inputs]
    try:  # a free size is taken to be within a slice's end, and to give a differentiated loop a step
        run = exported(function, fixed if name in ("get_item-3", "scan-empty") else [inputs[0], *fixed[1:]])
    except errors.ShapeError:  # it needs a number for its first axis
        run = exported(function, fixed)
    assert_agree(run, function, *inputs)


SPECIAL = np.float32([-np.inf, -100, -3, -1, -0.3, -1e-9, 0, 1e-9, 1e-3, 0.5, 1, 2.5, 100, np.inf, np.nan])
TYPES = "float32 bool int8 int16 int32 int64 uint8 uint16 uint32".split()
ELEMENTWISE = [x for x in vars(p).values() if isinstance(x, p.Elementwise)]


def edges(dtype):
    if dtype == "bool" or dtype == "float32":
        return np.array([False, True]) if dtype == "bool" else SPECIAL
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([n for n in (low, -7, -1, 0, 1, 2, 7, high) if n >= low], dtype)


@pytest.mark.parametrize(("op", "dtype"), [(op, t) for op in ELEMENTWISE for t in TYPES if t in op.accepts], ids=str)
def test_each_elementwise_primitive_at_the_edges(op, dtype, exported):
    values = edges(dtype)
    count = {p.THREEFRY: 4, p.WHERE: 3, p.RELU: 1, p.SIGMOID: 1, p.ERF: 1}.get(op) or getattr(np, op.name).nin
    if op is p.POWER and dtype != "float32":
        values = np.array([0, 1, 2, 3], dtype)
    inputs = [x.ravel() for x in np.meshgrid(*[values] * count)]
    inputs[0] = inputs[0] > 0 if op is p.WHERE else inputs[0]
    (actual,), expected = exported(op, inputs)(*inputs), op(*map(ops.array, inputs)).numpy()
    assert actual.dtype == expected.dtype
    if dtype == "float32":
        np.testing.assert_allclose(actual, expected, 2e-6, 1e-7 if op in (p.SIGMOID, p.ERF, p.SIN, p.COS) else 1e-40)
    else:
        assert_same(actual, expected)


def test_every_primitive_has_a_rule():
    def has_rule(kind):
        return rules.RULES.keys() & set(kind.__mro__)

    kinds = {x for m in (p, scan) for x in vars(m).values() if inspect.isclass(x) and issubclass(x, Op)}
    lacking = {kind.__name__ for kind in kinds - {Op, p.View, p.Product, p.Several} if not has_rule(kind)}
    assert lacking <= {"Eigenvectors", "AllReduce"}  # only training uses them


def test_a_nan_wins_a_reduction_and_sorts_after_infinity(exported):
    def extremes(x):
        return ops.max(x, 1), ops.min(x, 1), ops.argmax(x, 1), ops.argsort(x, 1), ops.argsort(x, 0)

    x = np.float32([[np.nan, np.inf, 2], [1, np.nan, 2], [1, 2, np.nan], [np.inf, 0, -np.inf], [1, 3, 2]])
    assert_agree(exported(extremes, [x]), extremes, x)


def padded(lengths, features):
    x = floats(len(lengths), max(lengths), features)
    return x * (np.arange(max(lengths))[:, None] < np.array(lengths)[:, None, None])


def tagger(x):
    x = layers.Masking()(x)
    return layers.UnsegmentInput()([layers.GRU(3, return_sequences=True)(layers.SegmentInput(3)(x)), x])


def attending(x):
    x = layers.Masking()(x)
    return layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True))


SEQUENCES = {
    "Maxout": lambda x: layers.Maxout(2)(x),
    "SegmentInput": lambda x: layers.SegmentInput(3, "first")(layers.Masking()(x)),
    "UnsegmentInput": tagger,
    "WarpRBF": lambda x: layers.WarpRBF(4, return_strengths=True)([x, x[:, 0]]),
    "NeuralGPU": lambda x: layers.NeuralGPU(4, num_layers=2, diagonal=True)(layers.Masking()(x)),
    "MultiRNNCell": lambda x: layers.RNN(
        layers.MultiRNNCell([layers.GRUCell(2), layers.LSTMCell(3)]), return_sequences=True, return_state=True
    )(layers.Masking()(x)),
    "Bidirectional": lambda x: layers.Bidirectional(layers.LSTM(2, return_sequences=True))(layers.Masking()(x)),
    "UniversalTransformer": lambda x: layers.UniversalTransformer(2, 4)(layers.Masking()(x)),
    "attention": attending,
    "strided": lambda x: layers.Conv1D(6, 3, 2, "same", groups=2)(x),
    "causal": lambda x: layers.Conv1D(2, 3, padding="causal", dilation_rate=2)(x),
    "transposed": lambda x: layers.Conv1DTranspose(2, 3, 2, "same")(x),
    "pooled": lambda x: [layers.MaxPooling1D(3, 2, "same")(x), layers.AveragePooling1D(2, padding="same")(x)],
}


@pytest.mark.parametrize("body", SEQUENCES.values(), ids=SEQUENCES)
def test_any_batch_length_and_mask(body, exported):
    model = shaken(Model(x := Input((None, 4), name="x"), body(x)))
    run = exported(model)
    assert run.inputs == {"x": ["batch", "x_axis_1", 4]}
    for lengths in [1], [4, 2], [3, 7, 0]:
        assert_agree(run, model, padded(lengths, 4))


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("window", "strides"), [((3, 3), 2), ((1, 4), 2), ((5, 2), (2, 1)), ((2, 4), (3, 2))])
def test_strided_and_transposed_convolutions_of_any_size(window, strides, padding, exported):
    up = layers.Conv2DTranspose(3, window, strides, padding)(x := Input((None, None, 2)))
    model = shaken(Model(x, [up, layers.Conv2D(2, window, strides, padding)(up)]))
    run = exported(model)
    for shape in (1, 1, 1, 2), (2, 4, 5, 2):
        assert_agree(run, model, floats(*shape))


def test_the_neural_gpu_model(exported):
    model = lamella.models.NeuralGPUModel(vocab_size=5, num_classes=3)
    model(np.ones((2, 3), "int32"))
    run = exported(shaken(model), [free(None, None, dtype="int32")])
    assert_agree(run, model, np.int32([[1, 2, 3, 4, 1], [4, 2, 0, 0, 0], [3, 0, 0, 0, 0]]))


def collatz(x):
    def step(n, count):
        return ops.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return ops.map(lambda n: ops.while_loop(lambda n, _: n > 1, step, (n, 0))[1], x)


def test_loops_and_branches_follow_the_data(exported):
    run = exported(collatz, [free(None, dtype="int32")])
    assert_same(run(np.int32([1, 6, 27])), np.int32([0, 8, 111]))
    assert_same(run(np.int32([])), np.int32([]))


def test_the_gradient_of_a_short_while_loop(exported):
    function = lamella.grad(lambda x: ops.sum(ops.while_loop(lambda x: ops.max(x) < 9, lambda x: x * x + 1, x, 5)))
    run = exported(function, [free(None)])
    for x in [10], [0.5, 2], [0]:
        assert_agree(run, function, np.float32(x))


def test_an_empty_batch(exported):
    model = Sequential([Input((3, 2)), layers.GRU(2, return_sequences=True), layers.Flatten(), layers.Dense(4)])
    assert exported(model)(floats(0, 3, 2))[0].shape == (0, 4)


def test_float64_stays_float64(exported):
    model = Sequential([Input((3,), dtype="float64"), layers.Dense(2, "tanh", dtype="float64")])
    assert_agree(exported(model, opset_version=21), model, floats(4, 3, dtype="float64"), tolerance=1e-14)


# Checks


@pytest.mark.parametrize("bad", [-1, 5])
def test_an_id_out_of_range_fails_the_run_and_names_the_layer(bad, exported):
    run = exported(Sequential([Input((2,), dtype="int32"), layers.Embedding(5, 3, name="words")]))
    run(np.int32([[0, 4]]))
    with pytest.raises(Refused, match=r"Embedding 'words' .* out of range"):
        run(np.int32([[0, 1], [2, bad]]))


def test_a_check_counts_only_in_the_branch_that_runs(exported):
    run = exported(lambda i: ops.cond(i[0] < 10, lambda: ops.take([1, 2], i), lambda: -i), [free(1, dtype="int32")])
    assert [run(np.int32([i]))[0].item() for i in (-1, 0, 10)] == [2, 1, -10]
    with pytest.raises(Refused, match="out of range"):
        run(np.int32([2]))


def test_sizes_that_the_trace_took_for_granted_are_checked(exported):
    run = exported(lambda x: x[:, :3], [free(None, None)])
    assert run(floats(2, 5))[0].shape == (2, 3)
    with pytest.raises(Refused, match="exported for sizes with"):
        run(floats(2, 2))


def test_axes_that_must_agree_share_a_name_and_are_checked(exported):
    a, b, c = (Input((None,), name=name) for name in "abc")
    run = exported(model := Model([a, b, c], layers.Concatenate()([a + b, c])))
    assert run.inputs == {"a": ["batch", "a_axis_1"], "b": ["batch", "a_axis_1"], "c": ["batch", "c_axis_1"]}
    assert_agree(run, model, [floats(2, 3), floats(2, 3, seed=1), floats(2, 5)])
    with pytest.raises(Refused, match="Axis 1 of 'b'"):
        run(floats(2, 3), floats(2, 1), floats(2, 5))


# Names and signatures


def test_nested_inputs_and_outputs_have_names(exported):
    age, first, second = Input((1,)), Input((2,)), Input((2,))
    model = Model({"pair": [first, second], "age": age}, {"age": age, "more": {"sum": first + second, "same": age}})
    run = exported(model)
    assert ([*run.inputs], run.outputs) == (["age", "pair_0", "pair_1"], ["age_1", "more_same", "more_sum"])
    assert_agree(run, model, {"age": floats(3, 1), "pair": [floats(3, 2), floats(3, 2, seed=1)]})


def test_listed_inputs_and_outputs_take_the_names_of_their_layers(exported):
    a, b = Input((None, 2), name="left <b>"), Input((3,), name="größe")
    model = Model([a, b], [layers.Dense(1, name="score")(a), layers.Dense(2, name="kind")(b)])
    specs = [free(1, 7, 2), InputSpec(shape=(1, 3), name="other")]
    assert exported(model).outputs == ["score", "kind"]
    for signature in specs, [specs]:
        assert exported(model, signature).inputs == {"left <b>": [1, 7, 2], "other": [1, 3]}


@pytest.mark.parametrize("key", ["", *(f"/{n}" for n in range(2, 5))])
def test_odd_names_give_a_valid_file(key, exported):
    model = Model({key: (x := Input((3,)))}, {key: layers.Dense(2)(x)})
    assert_agree(exported(model), model, {key: floats(2, 3)})


def test_a_signature_cannot_mix_up_the_inputs(exported):
    z, a = Input((2,), dtype="int32", name="z"), Input((2,), name="a")
    model = Model([z, a], ops.cast(z, "float32") - a)
    run = exported(model, [{name: InputSpec(shape=(None, 2)) for name in "za"}])
    assert_agree(run, model, {"z": np.int32([[1, 2]]), "a": floats(1, 2)})
    with pytest.raises(ValueError, match=r"input 0='a', but expected the model's order, \['z', 'a'\]"):
        exported(model, [a, z])


def test_numpys_float64_is_taken_as_predict_takes_it(exported):
    model = Sequential([layers.Dense(2)])
    model(np.ones((2, 3)))
    for signature in None, [np.ones((2, 3))]:
        assert_agree(exported(model, signature), model, floats(4, 3))
    assert_agree(exported(model, [free(None, 3, dtype="float64")]), model, np.ones((4, 3)))


def test_a_subclass_takes_what_it_was_first_called_on(exported):
    model = Applies(lambda x: ops.take(x["values"], x["ids"][:, 0], 1))
    with pytest.raises(ValueError, match="input_signature=None, but expected a list with an `InputSpec`"):
        exported(model)
    model({"values": floats(2, 3), "ids": np.int32([[0], [1]])})
    run = exported(model)
    assert run.inputs == {"ids": ["batch", 1], "values": ["batch", 3]}
    assert_agree(run, model, {"values": floats(3, 3), "ids": np.int32([[2], [1], [2]])})


# State and randomness


def test_draws_differ_between_runs_and_the_model_is_unchanged(exported):
    model = Model(x := Input((1000,)), layers.Dropout(0.25)(x, training=True))
    before, run = [x.numpy() for x in model.variables], exported(model)
    (first,), (second,) = (run(np.ones((10, 1000), "float32")) for _ in range(2))
    assert 0.23 < (first == 0).mean() < 0.27
    assert 0.05 < ((first == 0) & (second == 0)).mean() < 0.075
    assert_same([x.numpy() for x in model.variables], before)


def test_a_fixed_seed_draws_the_same_numbers(exported):
    def noisy(x):
        return x + lamella.random.normal(ops.shape(x), seed=3)

    assert_agree(exported(noisy, [free(None, 4)]), noisy, floats(3, 4))


# Refusals


@dataclass(frozen=True)
class Unknown(Op):
    def infer(self, x):
        return x.spec


def in_a_loop(x):
    return ops.scan(lambda carry, _: (Unknown()(carry), None), x, length=2)[0]


def endless_gradient(x):
    return lamella.grad(lambda x: ops.sum(ops.while_loop(lambda x: ops.max(x) < 9, lambda x: x * x + 1, x)))(x)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (Unknown(), NotImplementedError, "Lambda 'odd' uses Unknown, which has no ONNX form"),
        (in_a_loop, NotImplementedError, "Lambda 'odd' uses Unknown"),
        (endless_gradient, NotImplementedError, "Lambda 'odd' uses the gradient of a `while_loop`"),
        (lambda x: x if ops.sum(x) > 0 else -x, ValueError, r"Lambda 'odd' cannot be exported: .*test_export.py:\d+"),
        (lambda x: x * np.random.rand(), ValueError, "cannot be exported: it draws from"),
        (lambda x: x * len(range(x.shape[0])), errors.ShapeError, "Lambda 'odd' needs a number for batch"),
        (ops.view_as_complex, ValueError, "real inputs and outputs"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(function, error, message, path):
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        Sequential([Input((2,)), layers.Dense(2), layers.Lambda(function, name="odd")]).export(path)
    assert [(x, x.read_bytes()) for x in path.parent.iterdir()] == [(path, b"old")]


def test_a_stateful_layer_is_refused(path):
    with pytest.raises(ValueError, match=r"GRU 'memory' .* keeps no state"):
        Sequential([Input((3, 2), batch_size=2), layers.GRU(2, stateful=True, name="memory")]).export(path)


def test_too_large_a_model_is_refused(path, monkeypatch):
    monkeypatch.setattr(file, "MOST_BYTES", 4 * 100 * 100)
    Sequential([Input((99,)), layers.Dense(99)]).export(path)
    with pytest.raises(errors.OverBudgetError, match="under 2 GiB"):
        Sequential([Input((100,)), layers.Dense(100)]).export(path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("saved", {}, "format=None, but expected 'onnx'"),
        ("m.onnx", {"format": "tf_saved_model"}, "expected 'onnx'"),
        ("m.onnx", {"opset_version": 12}, "opset_version=12"),
        ("m.onnx", {"input_signature": [InputSpec(ndim=2)]}, "with a shape"),
        ("m.onnx", {"input_signature": [free(-1, 3)]}, "sizes and Nones"),
        ("m.onnx", {"input_signature": [(None, 3)]}, "with a shape"),
        ("m.onnx", {"input_signature": [free(None, 4)]}, r"expected \(None, 3\)"),
    ],
)
def test_bad_arguments(name, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        Sequential([Input((3,)), layers.Dense(1)]).export(tmp_path / name, **options)
    with pytest.raises(ValueError, match="no weights to export yet"):
        Sequential([layers.Dense(1)]).export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
