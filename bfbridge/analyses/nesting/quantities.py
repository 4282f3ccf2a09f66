"""What is tested: a variable, one element of it or an expression, as a function of one draw's named values."""

import functools
import keyword
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from bfbridge.errors import ModelError
from bfbridge.messages import suggest
from bfbridge.spec import expressions
from bfbridge.spec.expressions import Expression, Node
from bfbridge.target import Array, Values
from bfbridge.target.compiled import Program

# For each variable, the labels along each of its axes. An axis without labels has its positions.
Labels = Mapping[str, Sequence[Sequence[object]]]
_SUBSCRIPT = r"""\[((?:'[^']*'|"[^"]*"|[^\]])*)\]"""


@dataclass(frozen=True)
class Quantity:
    text: str
    expression: Expression
    variables: Mapping[str, str]  # the real name behind each identifier in the expression
    labels: Labels
    softened: bool = False  # whether a condition stands for its margin

    @classmethod
    def parse(cls, text: str, labels: Labels) -> "Quantity":
        """Names such as `1|g` need not be identifiers, and labels need no quotes."""
        if not isinstance(text, str):
            raise ModelError(f"Cannot test {text!r}. Give a variable's name or an expression, as text.")
        variables = {}

        def readable(match: re.Match) -> str:
            name, index = match.groups()
            plain = name.isidentifier() and not keyword.iskeyword(name)
            variables[identifier := name if plain else f"_{list(labels).index(name)}"] = name
            if index is None:
                return identifier
            known = {str(label) for axis in labels[name] for label in axis}
            keys = [index] if index in known else [key.strip() for key in index.split(",")]
            bare = [key in known or key.isidentifier() for key in keys]
            return f"{identifier}[{','.join(repr(key) if b else key for key, b in zip(keys, bare, strict=True))}]"

        names = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
        expression = expressions.parse(re.sub(rf"(?<![\w.])({names})(?!\w)(?:{_SUBSCRIPT})?", readable, text))
        if unknown := sorted(expression.names - variables.keys()):
            raise ModelError(f"There is no variable '{unknown[0]}' to test. {suggest(unknown[0], labels)}")
        if not variables:
            raise ModelError(f"'{text}' names no variable. Use one of {list(labels)}.")
        return cls(text, expression, variables, {key: labels[name] for key, name in variables.items()})

    def _evaluate(self, node: Node, values: Values, xp: object = jnp) -> Array:
        named = {key: values[name] for key, name in self.variables.items()}
        return replace(self.expression, root=node).evaluate(named, xp, self.labels)

    def __call__(self, values: Values) -> Array:
        return jnp.ravel(self._margin(values) if self.softened else self._evaluate(self.expression.root, values))

    @functools.cached_property
    def _numbered(self) -> np.ndarray:
        """Its value when each variable's elements hold their own flat positions."""
        shapes = {name: tuple(map(len, self.labels[key])) for key, name in self.variables.items()}
        values = {name: np.arange(np.prod(shape, dtype=int)).reshape(shape) for name, shape in shapes.items()}
        with np.errstate(all="ignore"):
            try:
                return np.ravel(self._evaluate(self.expression.root, values, np))
            except ModelError:
                raise
            except ValueError as error:
                raise ModelError(f"The shapes in '{self.text}' do not fit: {shapes}. Pick elements.") from error

    @property
    def size(self) -> int:
        return self._numbered.size

    @property
    def is_condition(self) -> bool:
        return self._numbered.dtype == bool

    @property
    def elements(self) -> tuple[str, np.ndarray] | None:
        """The variable and the flat positions in it, if this merely picks elements."""
        plain = self.expression.root.op in ("name", "index")
        return (next(iter(self.variables.values())), self._numbered) if plain else None

    def over(self, draws: Values) -> np.ndarray:
        """Its values, of shape (chain, draw, size), from arrays with those two leading axes."""
        leading = draws[next(iter(self.variables.values()))].shape[:2]
        if self.elements:
            name, positions = self.elements
            return draws[name].reshape(*leading, -1)[..., positions]
        rows = {name: draws[name].reshape(-1, *draws[name].shape[2:]).astype(float) for name in self.variables.values()}
        program = Program(lambda _, row: self(row), (), {name: value[0] for name, value in rows.items()})
        return program((), rows).reshape(*leading, -1)

    def as_margin(self) -> "Quantity":
        """For a condition, a continuous number that is positive just where all of it holds."""
        return replace(self, softened=True)

    def subject(self) -> "Quantity":
        """The one variable or element that a condition is about."""
        leaves = {node for node in self.expression.root.walk() if node.op in ("name", "index")}
        if len(leaves) > 1:
            raise ModelError(
                f"'{self.text}' is about several quantities, so a number is no null for it. Say what is equal, as in "
                "against={'a - b': 0}."
            )
        leaf, name = leaves.pop(), next(iter(self.variables.values()))
        text = name if leaf.op == "name" else f"{name}[{', '.join(map(str, leaf.detail[1]))}]"
        return replace(self, text=text, expression=replace(self.expression, root=leaf))

    def _margin(self, values: Values) -> Array:
        def visit(node: Node) -> Array:
            if node.op == "not":
                return -visit(node.args[0])
            if node.op in ("and", "or"):
                return functools.reduce(jnp.minimum if node.op == "and" else jnp.maximum, map(visit, node.args))
            if node.op != "compare" or {"==", "!="} & set(node.detail):
                raise ModelError(f"'{self.text}' must be made of < and >. Test an equality with savage_dickey().")
            sides = [self._evaluate(side, values) for side in node.args]
            links = zip(node.detail, sides, sides[1:], strict=False)
            return functools.reduce(jnp.minimum, [b - a if "<" in sign else a - b for sign, a, b in links])

        return jnp.min(visit(self.expression.root))


@dataclass(frozen=True)
class Point:
    """A point null: each quantity with its value, or values."""

    parts: tuple[tuple[Quantity, np.ndarray], ...]

    @classmethod
    def of(cls, quantities: Sequence[Quantity], values: Sequence[object]) -> "Point":
        parts = []
        for quantity, value in zip(quantities, values, strict=True):
            if quantity.is_condition:
                raise ModelError(
                    f"'{quantity.text}' is a condition. Test it with hypothesis(), or give the value apart."
                )
            try:
                parts.append((quantity, np.broadcast_to(np.ravel(np.asarray_chkfinite(value, float)), quantity.size)))
            except (ValueError, TypeError) as error:
                raise ModelError(
                    f"'{quantity.text}' cannot be tested against {value!r}. Give one finite number, or one for each "
                    f"of its {quantity.size} element(s)."
                ) from error
        return cls(tuple(parts))

    @property
    def quantities(self) -> list[Quantity]:
        return [quantity for quantity, _ in self.parts]

    @property
    def value(self) -> np.ndarray:
        return np.concatenate([value for _, value in self.parts])

    @property
    def subject(self) -> str:
        return ", ".join(quantity.text for quantity in self.quantities)

    def __str__(self) -> str:
        texts = (f"{value[0]:g}" if np.ptp(value) == 0 else str(value.tolist()) for _, value in self.parts)
        return ", ".join(f"{quantity.text} = {text}" for quantity, text in zip(self.quantities, texts, strict=True))
