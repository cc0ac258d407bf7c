import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from lamella.core.dims import divide_exactly, resolve, symbol

OPERATORS = st.sampled_from([operator.add, operator.sub, operator.mul])
LEAVES = st.sampled_from(["a", "b"]) | st.integers(-4, 4)
FORMULAS = st.recursive(
    LEAVES,
    lambda inner: (
        st.tuples(OPERATORS, inner, inner)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), inner, st.integers(1, 5))
    ),
    max_leaves=8,
)


def evaluate(formula, values):
    if isinstance(formula, tuple):
        return formula[0](evaluate(formula[1], values), evaluate(formula[2], values))
    return values.get(formula, formula)


@settings(derandomize=True, database=None, deadline=None)
@given(FORMULAS, st.integers(0, 20), st.integers(0, 20))
def test_symbolic_arithmetic_is_integer_arithmetic(formula, a, b):
    values = {"a": a, "b": b}
    assert resolve(evaluate(formula, {name: symbol(name) for name in values}), values) == evaluate(formula, values)


def test_exact_division():
    a, b = symbol("a"), symbol("b")
    assert divide_exactly(a * (b - 2) * 8, b - 2) == 8 * a
    assert divide_exactly(a * b + 1, a) is None
    assert divide_exactly(3 * a, 2) is None
