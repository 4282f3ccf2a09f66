"""Arithmetic on named values. Text is parsed against an allowed list and never run as Python."""

import ast
import functools
import importlib
import keyword
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bfbridge.errors import ModelError
from bfbridge.messages import shorten, suggest

MAX_CHARACTERS = 2000
MAX_DEPTH = 100


def special_functions(xp: Any) -> Any:
    """The module of special functions that goes with an array module."""
    name = {"numpy": "scipy.special", "jax.numpy": "jax.scipy.special"}.get(xp.__name__)
    return importlib.import_module(name) if name else xp


def _softmax(xp: Any, x: Any) -> Any:
    weights = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return weights / xp.sum(weights, axis=-1, keepdims=True)


def _truth(xp: Any, x: Any) -> Any:
    return x if _is_boolean(x) else _compare(xp, "!=", x, np.float64(0))


# Each takes the array module first.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": lambda xp, x: xp.abs(x),
    "sqrt": lambda xp, x: xp.sqrt(x),
    "exp": lambda xp, x: xp.exp(x),
    "log": lambda xp, x: xp.log(x),
    "log1p": lambda xp, x: xp.log1p(x),
    "tanh": lambda xp, x: xp.tanh(x),
    "logit": lambda xp, p: xp.log(p) - xp.log1p(-p),
    "invlogit": lambda xp, x: special_functions(xp).expit(x),
    "probit": lambda xp, p: np.sqrt(2) * special_functions(xp).erfinv(2 * p - 1),
    "invprobit": lambda xp, x: special_functions(xp).erfc(-x / np.sqrt(2)) / 2,
    "cloglog": lambda xp, p: xp.log(-xp.log1p(-p)),
    "invcloglog": lambda xp, x: -xp.expm1(-xp.exp(x)),
    "min": lambda xp, a, b: xp.minimum(a, b),
    "max": lambda xp, a, b: xp.maximum(a, b),
    "where": lambda xp, condition, a, b: xp.where(_truth(xp, condition), a, b),
    "sum": lambda xp, x: xp.sum(x, axis=-1),
    "mean": lambda xp, x: xp.mean(x, axis=-1),
    "std": lambda xp, x: xp.std(x, axis=-1),
    "softmax": _softmax,
    "outer": lambda xp, a, b: (a[..., :, None] * b[..., None, :]).reshape((*a.shape[:-1], -1)),
}
_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "negative": operator.neg,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_SYMBOLS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
    **{ast.And: "and", ast.Or: "or", ast.Not: "not", ast.USub: "negative"},
}


@dataclass(frozen=True)
class Node:
    """One checked operation.

    The leaves are "number" (`detail` is its value), "name" (the name), "index" (the name and its keys) and
    "matches" (a name and the text it is compared with). "compare" holds its chain of symbols in `detail`.
    """

    op: str
    args: tuple["Node", ...] = ()
    detail: Any = None

    def walk(self) -> Iterator["Node"]:
        yield self
        for arg in self.args:
            yield from arg.walk()


@dataclass(frozen=True, eq=False)
class Expression:
    """A parsed expression: its `text`, its syntax `tree`, and the checked operations under `root`."""

    text: str
    tree: ast.expr
    root: Node

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """The names whose values it needs."""
        nodes = list(self.root.walk())
        plain = {node.detail for node in nodes if node.op == "name"}
        return frozenset(plain | {node.detail[0] for node in nodes if node.op in ("index", "matches")})

    @functools.cached_property
    def level_names(self) -> frozenset[str]:
        """The names that it compares with text."""
        return frozenset(node.detail[0] for node in self.root.walk() if node.op == "matches")

    def evaluate(
        self, values: Mapping[str, Any], xp: Any = np, levels: Mapping[str, Sequence[Any]] | None = None
    ) -> Any:
        """Its value, computed with `xp`.

        `levels` gives a name's labels, one sequence (or None) for each axis. Those are the array's last axes, so
        a subscript passes over any leading axes of draws. Without labels a subscript starts at the first axis.
        """

        def look_up(name: str) -> Any:
            if name not in values:
                raise ModelError(f"unknown name {name!r} in {shorten(self.text)!r}. {suggest(name, values)}")
            return values[name]

        def visit(node: Node) -> Any:
            if node.op == "number":
                return np.float64(node.detail)
            if node.op == "name":
                return xp.asarray(look_up(node.detail))
            if node.op == "matches":
                return np.asarray(look_up(node.detail[0])) == node.detail[1]
            if node.op == "index":
                name, keys = node.detail
                return _subscript(name, xp.asarray(look_up(name)), keys, (levels or {}).get(name) or ())
            return apply(xp, node, [visit(arg) for arg in node.args])

        return visit(self.root)


def parse(text: str) -> Expression:
    """Parse `text`, or raise ModelError if it holds anything outside the allowed list."""
    return from_tree(syntax_tree(text), text)


def syntax_tree(text: str) -> ast.expr:
    """Python's syntax tree for `text`, within the limits on size and nesting."""
    if len(text) > MAX_CHARACTERS:
        raise ModelError(f"the expression is over {MAX_CHARACTERS} characters long. Split it into named parts.")
    try:
        tree = ast.parse(text.replace("\n", " ").strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reserved = set(re.findall(r"\w+", text)) & set(keyword.kwlist) - {"and", "or", "not"}
        fix = f"{min(reserved)!r} is a reserved word; rename it." if reserved else "Check brackets, commas and quotes."
        raise ModelError(f"cannot read {shorten(text)!r} ({getattr(error, 'msg', 'too complex')}). {fix}") from None
    layer: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        layer = [child for node in layer for child in ast.iter_child_nodes(node) if not isinstance(child, ast.Load)]
        if not layer:
            return tree
    raise ModelError(f"the expression nests over {MAX_DEPTH} operations deep. Split it into named parts.")


def from_tree(tree: ast.expr, text: str | None = None) -> Expression:
    """The expression for (part of) a result of `syntax_tree`."""
    return Expression(text or ast.unparse(tree), tree, _check(tree))


def literal(tree: ast.expr) -> str | float:
    """The label or position that `tree` spells out."""
    match tree:
        case ast.Constant(value=str() | int() | float() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
    raise ModelError(f"expected a level in quotes or a number, as in p['B'] or b[0], not {ast.unparse(tree)!r}.")


def _check(tree: ast.expr) -> Node:
    match tree:
        case ast.Constant(value=int() | float() as value) if abs(value) < 1e308:
            return Node("number", detail=float(value))
        case ast.Name(id=name):
            return Node("name", detail=name)
        case ast.Subscript(value=ast.Name(id=name), slice=key):
            keys = key.elts if isinstance(key, ast.Tuple) else [key]
            return Node("index", detail=(name, tuple(map(literal, keys))))
        case ast.List(elts=items) if items:
            return Node("list", tuple(map(_check, items)))
        case ast.Compare(
            ast.Name(id=name), [ast.Eq() | ast.NotEq() as sign], [ast.Constant(value=str() as text)]
        ) | ast.Compare(ast.Constant(value=str() as text), [ast.Eq() | ast.NotEq() as sign], [ast.Name(id=name)]):
            matches = Node("matches", detail=(name, text))
            return matches if isinstance(sign, ast.Eq) else Node("not", (matches,))
        case ast.Compare(left=left, ops=signs, comparators=rest) if all(type(s) in _SYMBOLS for s in signs):
            return Node("compare", tuple(map(_check, [left, *rest])), tuple(_SYMBOLS[type(s)] for s in signs))
        case ast.BinOp(op=ast.BitXor()):
            raise ModelError("^ is not allowed. Write a power as **.")
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _SYMBOLS:
            return Node(_SYMBOLS[type(op)], (_check(left), _check(right)))
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _check(operand)
        case ast.UnaryOp(op=unary, operand=operand) if type(unary) in _SYMBOLS:
            return Node(_SYMBOLS[type(unary)], (_check(operand),))
        case ast.BoolOp(op=logical, values=operands):
            return Node(_SYMBOLS[type(logical)], tuple(map(_check, operands)))
        case ast.Call(func=ast.Name(id=name), args=args, keywords=keywords):
            if name not in FUNCTIONS:
                raise ModelError(f"unknown function {name!r}. {suggest(name, FUNCTIONS)}")
            expected = FUNCTIONS[name].__code__.co_argcount - 1
            if keywords or len(args) != expected:
                raise ModelError(f"{name}() takes {expected} argument(s), without keywords.")
            return Node(name, tuple(map(_check, args)))
    raise ModelError(
        f"{shorten(ast.unparse(tree))} is not allowed here. An expression may hold numbers, names, + - * / **, "
        "comparisons (name == 'text' too), and, or, not, lists, subscripts and the listed functions."
    )


def apply(xp: Any, node: Node, args: Sequence[Any]) -> Any:
    """Carry out the operation of a node that is not a leaf."""
    if node.op == "compare":
        links = [_compare(xp, *link) for link in zip(node.detail, args, args[1:], strict=False)]
        return functools.reduce(operator.and_, links)
    if node.op == "not":
        return ~_truth(xp, args[0])
    if node.op in ("and", "or"):
        return functools.reduce(operator.and_ if node.op == "and" else operator.or_, [_truth(xp, x) for x in args])
    numbers = [as_number(x) for x in args]
    if node.op == "list":
        return xp.stack(xp.broadcast_arrays(*numbers), axis=-1)
    return _OPERATORS[node.op](*numbers) if node.op in _OPERATORS else FUNCTIONS[node.op](xp, *numbers)


def as_number(x: Any) -> Any:
    """`x`, with true and false as 1 and 0: array libraries would add them as a logical or."""
    return x * np.float64(1) if _is_boolean(x) else x


def _is_boolean(x: Any) -> bool:
    return getattr(x, "dtype", None) == "bool"


def _compare(xp: Any, symbol: str, left: Any, right: Any) -> Any:
    # On PyTensor variables, == asks whether they are the same object.
    by_element = getattr(xp, {"==": "eq", "!=": "neq"}.get(symbol, ""), _OPERATORS[symbol])
    return by_element(left, right)


def position(name: str, key: str | float, labels: Sequence[Any] | None, size: int) -> int:
    """Where `key` points on an axis. A whole number is a position unless the labels are numbers themselves."""
    labels = [] if labels is None else list(labels)
    for index, label in enumerate(labels):
        if label == key or (isinstance(key, str) and str(label) == key):
            return index
    numbered = any(isinstance(label, int | float | np.number) for label in labels)
    if not isinstance(key, str) and not numbered and key == math.floor(key) and -size <= key < size:
        return int(key) % size
    hint = suggest(key, labels) if labels else f"Its positions run from 0 to {size - 1}."
    raise ModelError(f"{name} has no level {key!r}. {hint}")


def _subscript(name: str, array: Any, keys: Sequence[str | float], labels: Sequence[Any]) -> Any:
    axes = list(labels) or [None] * array.ndim
    if not len(keys) <= len(axes) <= array.ndim:
        raise ModelError(f"{name} has {min(len(axes), array.ndim)} axes but {len(keys)} subscript(s).")
    leading = array.ndim - len(axes)
    picks = [position(name, key, axes[axis], array.shape[leading + axis]) for axis, key in enumerate(keys)]
    return array[(*[slice(None)] * leading, *picks)]
