"""`savage_dickey_table`: a test of each coefficient in turn."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bfbridge.analyses.nesting import point_null, session
from bfbridge.analyses.nesting.quantities import Point, Quantity
from bfbridge.api import Options, seed_of
from bfbridge.backends import fits
from bfbridge.backends.sources import Source
from bfbridge.errors import ModelError

_COLUMNS = ("log_bf10", "error", "bf10", "bf01", "bound", "reliable", "verdict")


def _coefficients(idata: Any, source: Source | None, prior: Any, value: float) -> list[str]:
    """The variables that may lie on either side of the value, but for the standardised parts of group effects."""
    if source:
        return [
            site.name
            for site in source.model.sites
            if site.support in ("real", "realvector", "independentconstraint")
            and not site.integers
            and not site.name.endswith(("_offset", "_decentered"))
        ]
    if prior is not None:
        return list(prior) if isinstance(prior, dict) else []
    posterior = fits.chains(idata)
    draws = fits.chains(idata, group="prior")
    return [name for name, each in draws.items() if name in posterior and each.min() < value < each.max()]


def savage_dickey_table(
    idata: Any,
    var_names: str | Sequence[str] | None = None,
    value: float = 0.0,
    *,
    model: Any = None,
    prior: Any = None,
    random_seed: Any = None,
    **options: Any,
) -> pd.DataFrame:
    """One row for each element of the variables, each tested against `value` with the others left free.

    By default these are the variables whose prior is on the whole real line. A row that has no ratio holds NaN, with
    the reason in `notes`. Keywords are those of `savage_dickey`.
    """
    settings, seed, model = Options(**options), seed_of(random_seed), session.model_of(idata, model, prior)
    source = None if model is None else settings.read(model)
    texts = [var_names] if isinstance(var_names, str) else list(var_names or _coefficients(idata, source, prior, value))
    if not texts:
        raise ModelError("No coefficient was found to test. Name the variables in var_names.")
    rows = {}
    with session.opened(idata, source, prior, texts, settings, seed) as given:
        for title, quantity in (each for whole in given.quantities for each in _elements(whole).items()):
            try:
                found = point_null.ratio(given, Point.of([quantity], [value]), settings.method)
            except ModelError as refusal:
                if settings.method not in point_null.METHODS:
                    raise
                rows[title] = {"log_bf10": np.nan, "reliable": False, "notes": str(refusal)}
                continue
            found = session.finished(found, given, settings, seed)
            rows[title] = {name: getattr(found, name) for name in _COLUMNS} | {
                "notes": " ".join(found.problems + found.notes)
            }
    return pd.DataFrame.from_dict(rows, orient="index").reindex(index=list(rows), columns=[*_COLUMNS, "notes"])


def _elements(quantity: Quantity) -> dict[str, Quantity]:
    if quantity.expression.root.op != "name" or not (axes := next(iter(quantity.labels.values()))):
        return {quantity.text: quantity}
    name, found = quantity.text.strip(), {}
    for labels in itertools.product(*(map(str, axis) for axis in axes)):
        found[f"{name}[{', '.join(labels)}]"] = Quantity.parse(f"{name}[{', '.join(map(repr, labels))}]", {name: axes})
    return found
