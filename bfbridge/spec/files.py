"""Specs as TOML files, and the library of them."""

import os
import tomllib
from pathlib import Path
from typing import Any

from bfbridge.errors import ModelError
from bfbridge.messages import located, suggest
from bfbridge.spec.reading import read_text
from bfbridge.spec.spec import Spec

FORMAT = 1
MAX_TOML_MEGABYTES = 10
_KEYS = ("format", "title", "data", "observe", "hypotheses", "prior_probs", "sensitivity")


def load(path: str | os.PathLike[str], data: Any = None) -> Spec:
    """Read a spec. `data`, a CSV path, DataFrame or dict, takes the place of the spec's own file and columns."""
    path = Path(path)
    if not path.exists() and path.stem in library():
        raise ModelError(f"cannot read {path}. Check the path, or copy the library's: bfbridge new {path.stem}")
    text = read_text(path, MAX_TOML_MEGABYTES)
    with located(str(path)):
        try:
            document = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise ModelError(
                f'not valid TOML: {error}. Distributions go in straight double quotes, as in p = "Beta(1, 1)", '
                "numbers take a decimal point, and each name appears once in its table."
            ) from None
        if (version := document.pop("format", FORMAT)) != FORMAT:
            raise ModelError(f"this bfbridge reads format {FORMAT}, not {version!r}. Upgrade it for later formats.")
        if unknown := [key for key in document if key not in _KEYS]:
            raise ModelError(f"unknown key {unknown[0]!r}. {suggest(unknown[0], _KEYS)}")
        own = document.pop("data", {})
        if not isinstance(own, dict):
            raise ModelError('data must be a table: [data], then lines such as file = "trials.csv" or n = 20.')
        if isinstance(own.get("file"), str):
            own["file"] = path.parent / own["file"]
    return Spec(own, **document, source=str(path), new_data=data)


def library() -> dict[str, Path]:
    """The specs that ship with bfbridge, by name."""
    package = Path(__file__).resolve().parent.parent
    folder = package / "models" if (package / "models").is_dir() else package.parent / "models"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}
