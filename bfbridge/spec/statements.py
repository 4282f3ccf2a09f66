"""Parse the lines of a spec, such as `p = "Beta(1, 1, by=variant)"`, and put them in order."""

import ast
import graphlib
import keyword
import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bfbridge.errors import ModelError
from bfbridge.messages import listing, located, shorten, suggest
from bfbridge.spec.distributions import FAMILIES, Family
from bfbridge.spec.expressions import FUNCTIONS, Expression, from_tree, literal, parse, syntax_tree

MAX_NAMES = 500


@dataclass(frozen=True, eq=False)
class Draw:
    """A variable with a distribution. `args` follows the order of the family's parameters."""

    text: str
    family: Family
    args: Mapping[str, Expression]
    bounds: Mapping[str, Expression]
    by: str | None
    ties: tuple[tuple[str | float, ...], ...]

    @property
    def names(self) -> frozenset[str]:
        return self.level_names.union(*(part.names for part in [*self.args.values(), *self.bounds.values()]))

    def variable(self, name: str) -> str:
        """What the compiled models call the random variable of this line. Tied levels are derived from it."""
        return f"{name}_free" if self.ties else name

    @cached_property
    def level_names(self) -> frozenset[str]:
        """The columns that it reads as levels."""
        parts = [*self.args.values(), *self.bounds.values()]
        return frozenset([self.by] if self.by else []).union(*(part.level_names for part in parts))


Statement = Draw | Expression


def parse_table(table: Any) -> dict[str, Statement]:
    """Parse each line of a table of the spec."""
    if not isinstance(table, Mapping):
        raise ModelError(f'expected a table of lines like p = "Beta(1, 1)", not {shorten(table)!r}.')
    if len(table) > MAX_NAMES:
        raise ModelError(f"a table may hold at most {MAX_NAMES} names. Use by= for one parameter a group.")
    statements = {}
    for name, text in table.items():
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
            raise ModelError(
                f"{name!r} cannot be a name. Start with a letter, use letters, digits and _, and avoid reserved words "
                'such as lambda. To observe an expression, name it in [data]: change = "after - before".'
            )
        if not isinstance(text, str | numbers.Real | list):
            raise ModelError(f'{name} must be text such as "Beta(1, 1)", or a number, not {shorten(text)}.')
        with located(f'{name} = "{shorten(text)}"'):
            statements[name] = _parse_statement(str(text))
    return statements


def in_dependency_order(statements: Mapping[str, Statement], recoding: bool = False) -> dict[str, Statement]:
    """`statements`, each after those it uses and otherwise as written. In `recoding`, a line may use its own name."""
    parents = {name: line.names - {name} if recoding else line.names for name, line in statements.items()}
    try:
        graphlib.TopologicalSorter(parents).prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(reversed(error.args[1]))
        raise ModelError(f"the definitions form a cycle ({cycle}). Define one of them without the others.") from None
    ordered: dict[str, Statement] = {}

    def add(name: str) -> None:
        if name in statements and name not in ordered:
            for parent in sorted(parents[name]):
                add(parent)
            ordered[name] = statements[name]

    for name in statements:
        add(name)
    return ordered


def ancestors(names: Iterable[str], statements: Mapping[str, Statement]) -> set[str]:
    """`names`, and every name that they depend on through `statements`."""
    found, waiting = set(), set(names)
    while waiting:
        found.add(name := waiting.pop())
        if name in statements:
            waiting |= statements[name].names - found
    return found


def _parse_statement(text: str) -> Statement:
    tree = syntax_tree(text)
    for node in ast.walk(tree):
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)) or node.func.id in FUNCTIONS:
            continue
        name, known = node.func.id, ["Delta", *FAMILIES]
        if name not in known:
            raise ModelError(f"unknown distribution or function {name!r}. {suggest(name, [*FUNCTIONS, *known])}")
        if node is not tree:
            raise ModelError(f"{name}(...) cannot be part of an expression. Give it a name on a line of its own.")
    match tree:
        case ast.Call(ast.Name("Delta"), [point], []) | ast.Call(ast.Name("Delta"), [], [ast.keyword("c", point)]):
            return from_tree(point, text)
        case ast.Call(ast.Name("Delta")):
            raise ModelError("Delta takes one value and nothing else, as in Delta(0.5).")
        case ast.Call(ast.Name(name)) if name in FAMILIES:
            return _parse_draw(text, FAMILIES[name], tree)
    return from_tree(tree, text)


def _parse_draw(text: str, family: Family, call: ast.Call) -> Draw:
    signature = f"{family.name}({listing(family.parameters)})"
    given = dict(zip(family.parameters, call.args, strict=False)) | {str(k.arg): k.value for k in call.keywords}
    if len(given) < len(call.args) + len(call.keywords):
        raise ModelError(f"too many arguments, or one given twice, for {signature}.")
    by, tie = given.pop("by", None), given.pop("tie", None)
    if by is not None and not isinstance(by, ast.Name):
        raise ModelError("by= takes the name of one column, without quotes, as in by=variant.")
    if tie is not None and by is None:
        raise ModelError("tie= joins levels of a group, so it needs by= as well.")
    ends: list[str] = [end for end in ("lower", "upper") if end in given and end not in family.parameters]
    bounds = {end: from_tree(given.pop(end)) for end in ends}
    if bounds and family.tails is None:
        raise ModelError(f"{family.name} cannot be truncated. lower= and upper= are for proper continuous ones.")

    args = {name: from_tree(tree) for name, tree in given.items()}
    for form in family.forms:
        inputs = set(re.findall(r"{(\w+)}", " ".join(form.values())))
        if inputs <= args.keys() and not form.keys() & args.keys():
            texts = {name: f"({args.pop(name).text})" for name in inputs}
            args |= {name: parse(template.format(**texts)) for name, template in form.items()}
    args = {name: parse(default) for name, default in family.defaults.items()} | args
    if unknown := args.keys() - family.parameters.keys():
        raise ModelError(f"{signature} cannot use {min(unknown)}= here. {suggest(min(unknown), family.parameters)}")
    optional = {"n"} if family.name == "Multinomial" else set()  # the observed totals serve
    if missing := family.parameters.keys() - args.keys() - optional:
        raise ModelError(f"{signature} needs a value for {listing(sorted(missing))}.")
    ordered = {name: args[name] for name in family.parameters if name in args}
    return Draw(text, family, ordered, bounds, by.id if by else None, _parse_ties(tie) if tie else ())


def _parse_ties(tree: ast.expr) -> tuple[tuple[str | float, ...], ...]:
    nested = isinstance(tree, ast.List) and tree.elts and isinstance(tree.elts[0], ast.List)
    ties = []
    for levels in tree.elts if nested and isinstance(tree, ast.List) else [tree]:
        if not isinstance(levels, ast.List) or len(levels.elts) < 2:
            raise ModelError("tie= takes two or more levels, as in tie=['A', 'B'] or tie=[['A', 'B'], ['C', 'D']].")
        ties.append(tuple(map(literal, levels.elts)))
    return tuple(ties)
