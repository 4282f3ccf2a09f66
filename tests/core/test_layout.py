"""Imports run one way, as docs/design.md says."""

import ast
import graphlib
from pathlib import Path

import bfbridge

ROOT = Path(bfbridge.__file__).parent
LAYERS = [
    {"errors", "messages", "formatting", "fingerprint", "storage", "results", "stacks"},
    {"spec", "target"},
    {"backends", "estimators"},
    {"prior_mass", "methods", "fitting", "api"},
    {"analyses"},
    {"report"},
    {"cli", "__init__", "__main__"},
]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}


def imports_of(path):
    """Our own modules that a file imports, anywhere in it."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "bfbridge":
            home = node.module.split(".")[1:]
            for alias in node.names:
                choices = (".".join(parts) for parts in ([*home, alias.name], home, [*home, "__init__"]))
                found.add(next(choice for choice in choices if choice in MODULES))
    return found


IMPORTS = {name: imports_of(path) for name, path in MODULES.items()}


def test_no_part_imports_one_above_it():
    level = {part: index for index, parts in enumerate(LAYERS) for part in parts}
    pairs = {(name.split(".")[0], used.split(".")[0]) for name, uses in IMPORTS.items() for used in uses}
    assert {(part, used) for part, used in pairs if level[used] > level[part]} == set()
    apart = [("estimators", "backends"), ("estimators", "spec"), ("target", "spec")]
    assert not pairs & {*apart, *(pair[::-1] for pair in apart)}


def test_no_modules_form_a_cycle():
    # A hypothesis names its spec in an annotation.
    acyclic = IMPORTS | {"spec.hypothesis": IMPORTS["spec.hypothesis"] - {"spec.spec"}}
    assert set(graphlib.TopologicalSorter(acyclic).static_order()) == MODULES.keys()
