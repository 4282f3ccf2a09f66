"""`evidence`: picks the backend and the method for one model. Closed forms load no PPL and no JAX."""

import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bfbridge.errors import ModelError, NotApplicable
from bfbridge.fingerprint import Fingerprint
from bfbridge.formatting import parameter_text
from bfbridge.messages import improper_priors
from bfbridge.results import Evidence, versions
from bfbridge.spec import Hypothesis

if TYPE_CHECKING:
    from bfbridge.backends.sources import Source
    from bfbridge.estimators.budget import Budget
    from bfbridge.fitting import Fit

BACKENDS = ("pymc", "numpyro")


def seed_of(random_seed: Any) -> int:
    """One integer that fixes a whole result, from None, an integer, a NumPy generator or a JAX key."""
    if isinstance(random_seed, int | np.integer):
        if random_seed < 0:
            raise ModelError(f"random_seed is {random_seed}. Use a whole number from 0 up.")
        return int(random_seed)
    if type(random_seed).__module__.startswith("jax"):
        import jax

        random_seed = np.asarray(jax.random.key_data(random_seed))
    return int(np.random.default_rng(random_seed).integers(2**31))


def child_seeds(seed: int, count: int) -> list[int]:
    return [int(child.generate_state(1)[0]) for child in np.random.SeedSequence(seed).spawn(count)]


@dataclass(frozen=True)
class Options:
    """The keywords that every verb shares; `evidence` explains them."""

    method: Any = "auto"
    backend: str | None = None
    tol: float = 0.01
    max_seconds: float | None = None
    progressbar: bool = True
    model_args: tuple = ()
    model_kwargs: Mapping[str, Any] | None = None
    potentials: Mapping[str, str] | None = None
    shared_improper: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.backend not in (None, *BACKENDS):
            raise ModelError(f"There is no backend {self.backend!r}. Use 'pymc' or 'numpyro'.")
        if not self.tol > 0 or not (self.max_seconds is None or self.max_seconds > 0):
            raise ModelError(f"tol is {self.tol} and max_seconds is {self.max_seconds}. Both must be above zero.")
        if isinstance(self.shared_improper, str):
            object.__setattr__(self, "shared_improper", [self.shared_improper])

    @property
    def method_name(self) -> str:
        return getattr(self.method, "name", self.method)

    @property
    def allows_closed_form(self) -> bool:
        return self.method == "exact" or (self.method, self.backend) == ("auto", None)

    def with_improper_of(self, models: Iterable[Any]) -> "Options":
        """A spec has already checked that its hypotheses share their improper priors."""
        names = {name for model in models if isinstance(model, Hypothesis) for name in model.improper}
        return replace(self, shared_improper=sorted({*self.shared_improper, *names}))

    def budget(self, polish: bool = True) -> "Budget":
        from bfbridge.estimators.budget import Budget

        return Budget(self.tol, self.max_seconds, polish)

    def read(self, model: Any, variables: Collection[str] = ()) -> "Source":
        from bfbridge.backends import sources

        if isinstance(model, sources.Source):
            return model
        backend = self.backend or ("pymc" if self.method_name == "pymc-smc" else None)
        return sources.read(model, self.model_args, self.model_kwargs, self.potentials, backend, variables)


def evidence(
    model: Any = None,
    *,
    posterior: Any = None,
    model_args: tuple = (),
    model_kwargs: Mapping[str, Any] | None = None,
    potentials: Mapping[str, str] | None = None,
    method: Any = "auto",
    backend: str | None = None,
    tol: float = 0.01,
    max_seconds: float | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> Evidence:
    """The marginal likelihood of one model.

    Parameters
    ----------
    model
        A `pm.Model` (by default the enclosing one), a NumPyro function or fitted `MCMC`, a Bambi model, or one
        hypothesis of a spec.
    posterior
        Draws that you already have: a DataTree, InferenceData, `MCMC` or dict. They save work and need not be perfect.
    model_args, model_kwargs
        The arguments of a NumPyro function.
    potentials
        Whether each `pm.Potential` or `numpyro.factor` is part of the "prior" or the "likelihood".
    method
        "auto", "exact", "smc", "ais", "nested", "forward" or "pymc-smc", or an object such as `SMC(particles=1024)`.
    backend
        "pymc" or "numpyro", for a spec. Naming one asks for its estimate even where there is a closed form.
    tol
        A ceiling on the standard error of the log evidence.
    max_seconds
        Return what there is after about this long. Compilation cannot be cut short.
    """
    options = Options(method, backend, tol, max_seconds, progressbar, model_args, model_kwargs, potentials)
    return evidence_with(options, model, seed_of(random_seed), posterior)


def evidence_with(
    options: Options, model: Any, seed: int, posterior: Any = None, null: Mapping[str, Any] | None = None
) -> Evidence:
    """`evidence` for analyses: `model` may be a Source, and `null` pins some of its variables."""
    started = time.perf_counter()
    closed = options.allows_closed_form and isinstance(model, Hypothesis) and null is None
    if closed and (found := _closed_form(options, model, seed)):
        return replace(found, seconds=time.perf_counter() - started)
    from bfbridge.fitting import Fit

    rng, budget = np.random.default_rng(seed), options.budget()
    with budget.running("bfbridge", options.progressbar):
        source = options.read(model)
        fit = Fit.of(source, _estimator(options, source, null), rng, budget, posterior, null, options.shared_improper)
    return replace(describe(fit, options.method_name), random_seed=seed, seconds=time.perf_counter() - started)


def _estimator(options: Options, source: "Source", null: Mapping[str, Any] | None) -> Any:
    if options.method != "exact":
        return options.method
    if free := [site.name for site in source.model.sites if not site.integers and site.name not in (null or ())]:
        raise NotApplicable(
            f"No closed form is known for '{source.name}', in which '{free[0]}' is free. Use method='auto'."
        )
    return "auto"


def _closed_form(options: Options, hypothesis: Hypothesis, seed: int) -> Evidence | None:
    if (exact := hypothesis.exact()) is None:
        return None
    if refused := [name for name in hypothesis.improper if name not in options.shared_improper]:
        raise improper_priors(refused)
    estimating = replace(options, method="auto", backend=options.backend or "numpyro")
    return Evidence(
        log_evidence=float(exact.log_evidence),
        error=0.0,
        method="exact",
        name=hypothesis.name,
        diagnostics={"closed_form": exact.family} | ({"flat": exact.flat} if exact.flat else {}),
        priors=hypothesis.priors_with_constants(),
        likelihood=hypothesis.likelihood(),
        fingerprint=Fingerprint.of(hypothesis.observed(), hypothesis.discrete_observed),
        random_seed=seed,
        versions=versions(),
        fitted=lambda: evidence_with(estimating, hypothesis, seed).fit,
    )


def describe(fit: "Fit", method: str = "auto") -> Evidence:
    """The Evidence that reports a Fit."""
    source, target, estimate = fit.source, fit.target, fit.estimate
    priors, likelihood = source.descriptions or (
        {name: site.description for name, site in target.sites.items()},
        {seen.name: seen.description for seen in target.model.observed},
    )
    priors = dict(priors)
    for name, pin in target.arguments["pins"].items():
        fixed = f"fixed at {parameter_text(pin[~np.isnan(pin)])}"
        priors[name] = (
            f"{priors[name]}, with elements {np.argwhere(~np.isnan(pin)).squeeze().tolist()} {fixed}"
            if np.isnan(pin).any()
            else fixed
        )
    notes = list(target.notes)
    if target.layout.summed:
        notes.append(
            "These discrete variables were summed out exactly: "
            + ", ".join(repr(site.name) for site in target.layout.summed)
            + "."
        )
    if (
        target.dim
        and method in ("auto", "smc", "ais")
        and not target.differentiable
        and not any("JAX cannot" in note for note in notes)
    ):
        notes.append("JAX has no gradient for part of this model, so finite differences stood in, which is slow.")
    return Evidence(
        log_evidence=estimate.log_value,
        error=estimate.error,
        method=method if target.dim or estimate.error else "exact",
        name=source.name,
        backend=source.model.backend,
        notes=tuple(notes),
        problems=estimate.problems,
        diagnostics=estimate.diagnostics
        | ({} if source.automatic_priors is None else {"automatic_priors": source.automatic_priors}),
        priors=priors,
        likelihood=likelihood,
        fingerprint=target.fingerprint,
        versions=versions("jax", source.model.backend),
        fitted=lambda: fit,
    )
