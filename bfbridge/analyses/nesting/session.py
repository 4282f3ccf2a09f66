"""What `savage_dickey` and `hypothesis` share: their inputs, and the form of their result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from bfbridge.analyses.nesting.draws import Draws
from bfbridge.analyses.nesting.joint import Joint
from bfbridge.api import Options
from bfbridge.backends import sources
from bfbridge.errors import ModelError
from bfbridge.messages import above_tol
from bfbridge.results import BayesFactor, versions


def model_of(fit: Any, model: Any, prior: Any) -> Any:
    """The model that was passed, or else a NumPyro fit's own or the enclosing PyMC one, unless a prior was passed."""
    if model is not None and prior is not None:
        raise ModelError("Both model= and prior= were given, and the model has a prior of its own. Pass one of them.")
    if model is not None or prior is not None:
        return model
    if sources.is_instance(fit, "numpyro.infer", "MCMC"):
        return fit
    try:
        return sources.current_model()
    except ModelError:
        return None


@contextmanager
def opened(
    fit: Any, model: Any, prior: Any, texts: Sequence[str], options: Options, seed: int
) -> Iterator[Joint | Draws]:
    # Up to four integrals share the ceiling on the error.
    rng, budget = np.random.default_rng(seed), replace(options, tol=options.tol / 2).budget()
    with budget.running("bfbridge", options.progressbar):
        yield Draws(fit, prior, texts, rng) if model is None else Joint(fit, model, texts, options, rng, budget)


def finished(result: BayesFactor, given: Joint | Draws, options: Options, seed: int) -> BayesFactor:
    """With its provenance. `tol` binds only where more work could meet it."""
    if isinstance(given, Draws):
        return replace(result, random_seed=seed, versions=versions("arviz"))
    short = above_tol(result.error, options.tol) if options.method == "auto" and not result.problems else []
    return replace(
        result,
        problems=(*result.problems, *short),
        priors=given.priors,
        random_seed=seed,
        versions=versions("jax", given.source.model.backend),
    )
