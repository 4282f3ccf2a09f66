"""The methods by name. This is the one place where a backend's sampler is dressed as an estimator."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bfbridge.backends import fits, samplers
from bfbridge.backends.sources import Source
from bfbridge.errors import ModelError
from bfbridge.estimators.auto import Auto
from bfbridge.estimators.budget import Budget
from bfbridge.estimators.estimate import Estimate, combine
from bfbridge.estimators.forward import Forward
from bfbridge.estimators.nested import Nested
from bfbridge.estimators.tempering import AIS, SMC
from bfbridge.messages import above_tol
from bfbridge.target import Target


@dataclass(frozen=True)
class PyMCSMC:
    """`pm.sample_smc`, run once, with the error from its chains."""

    draws: int = 1000
    chains: int = 16
    name = "pymc-smc"

    def run(self, source: Source, target: Target, rng: np.random.Generator, budget: Budget) -> Estimate:
        replicates, fit = samplers.pymc_smc(source, target, rng, self.draws, self.chains)
        value, error = combine(replicates)
        problems = above_tol(error, budget.tol, "PyMCSMC(draws=)")
        if not np.std(replicates) < 0.7:
            error = max(error, float(np.nan_to_num(np.var(replicates) + np.std(replicates), nan=np.inf)))
            problems = ["PyMC's chains disagree, so their mean is probably too low. Use method='auto'."]

        def draw(rng: np.random.Generator, count: int) -> np.ndarray:
            positions = fits.positions(fit["posterior"], Source(source.model, source.name, source.native), target, rng)
            assert positions is not None
            return positions[np.arange(count) % len(positions)]

        return Estimate(value, error, tuple(problems), {"replicates": replicates.tolist()}, draw)


METHODS = {method.name: method for method in (Auto, SMC, AIS, Nested, Forward, PyMCSMC)}


def resolve(method: Any) -> Any:
    if isinstance(method, tuple(METHODS.values())):
        return method
    if method not in METHODS:
        raise ModelError(
            f"There is no method {method!r} for one model. "
            f"Use one of {['exact', *METHODS]}; comparisons also take 'supermodel'."
        )
    return METHODS[method]()
