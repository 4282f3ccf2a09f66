import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bfbridge.errors import ModelError
from bfbridge.spec.expressions import MAX_CHARACTERS, parse

VALUES = {"a": 0.25, "b": -2.0, "p": np.array([0.1, 0.7]), "m": np.array([[1.0, 2.0], [3.0, 4.0]])}
LEVELS = {"p": [["A", "B"]], "m": [["x", "y"], None]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 - 2 * a ** 2 / -b", 0.9375),
        ("abs(b) + sqrt(a)", 2.5),
        ("logit(a)", math.log(1 / 3)),
        ("invlogit(b)", 1 / (1 + math.e**2)),
        ("invprobit(b)", 0.022750131948179),
        ("probit(0.975)", 1.959963984540054),
        ("invcloglog(cloglog(a))", 0.25),
        ("b < a < 1", True),
        ("b < 1 < a", False),
        ("a > 0 and not b > 0", True),
        ("a < 0 or b > 0", False),
        ("(a > 0) + (b < 0)", 2),
        ("where(a == 0.25, min(a, b), max(a, b))", -2),
        ("p['B'] - p[0]", 0.6),
        ("m['y', 0] + m[0, -1]", 5),
        ("softmax([0, log(3)])", [0.25, 0.75]),
        ("outer(p, [1, 10])", [0.1, 1, 0.7, 7]),
        ("mean(p) + std(p) + sum(p)", 1.5),
    ],
)
@pytest.mark.parametrize("xp", [np, jnp])
def test_values(text, expected, xp):
    with jax.enable_x64(True):
        np.testing.assert_allclose(parse(text).evaluate(VALUES, xp, LEVELS), expected, atol=1e-12)


def test_subscripts_pass_over_leading_draws():
    draws = {"p": np.arange(6.0).reshape(3, 2)}
    assert parse("p['B']").evaluate(draws, levels=LEVELS).tolist() == [1, 3, 5]


def test_numeric_labels_are_not_positions():
    assert parse("p[1]").evaluate(VALUES, levels={"p": [[1, 2]]}) == 0.1
    with pytest.raises(ModelError, match="no level 0"):
        parse("p[0]").evaluate(VALUES, levels={"p": [[1, 2]]})


def test_names_survive_pickling():
    assert pickle.loads(pickle.dumps(parse("exp(a) + p['B'] * (g == 'x')"))).names == {"a", "p", "g"}


@pytest.mark.parametrize(
    "text",
    [
        *["a.real", "open('x')", "(lambda: 1)()", "[x for x in p]", "p[a]", "p[0:1]", "a if b else 1", "a ^ 2"],
        *["'a' * 3", "1j", "1e999", "exp(1, 2)", "", "a\0", "-" * 500 + "1", "(" * 500 + "1" + ")" * 500],
        "1" + " " * MAX_CHARACTERS,
    ],
)
def test_everything_else_is_refused(text):
    with pytest.raises(ModelError):
        parse(text)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"ab12()[]+-*/<,.' ", "**", "==", "exp", " and ", "not "]), max_size=12).map("".join))
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_any_text_parses_or_is_refused(text):
    try:
        expression = parse(text)
    except ModelError:
        return
    assert all(name in text for name in expression.names)
