"""The one table of distributions, which serves NumPy, SciPy, PyMC and NumPyro."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bfbridge.spec import logmath as lm
from bfbridge.spec.expressions import special_functions as special


@dataclass(frozen=True)
class Domain:
    """The values that a parameter or a variable may take."""

    text: str
    lower: float = -np.inf
    upper: float = np.inf
    excludes_lower: bool = False
    whole: bool = False
    vector: bool = False
    sums_to_one: bool = False

    def holds(self, x: Any) -> Any:
        """Whether each number, or each vector, lies inside."""
        inside = np.isfinite(x) & (x > self.lower if self.excludes_lower else x >= self.lower) & (x <= self.upper)
        if self.whole:
            inside = inside & (x == np.floor(x))
        if self.vector:
            inside = inside.all(-1)
        return inside & (np.abs(np.sum(x, -1) - 1) < 1e-9) if self.sums_to_one else inside


REAL = Domain("a finite number")
POSITIVE = Domain("above 0", 0, excludes_lower=True)
NON_NEGATIVE = Domain("0 or more", 0)
UNIT = Domain("between 0 and 1", 0, 1)
COUNT = Domain("a whole number, 0 or more", 0, whole=True)
BINARY = Domain("0 or 1", 0, 1, whole=True)
POSITIVES = Domain("a list of numbers above 0", 0, excludes_lower=True, vector=True)
COUNTS = Domain("a list of whole numbers, 0 or more", 0, whole=True, vector=True)
SIMPLEX = Domain("a list of probabilities that sum to 1", 0, 1, vector=True, sums_to_one=True)


@dataclass(frozen=True)
class Family:
    """A distribution. Its name and parameters are PyMC's, and every function takes them in that order."""

    name: str
    parameters: Mapping[str, Domain]
    support: Domain
    log_density: Callable[..., Any]  # (x, *parameters), in NumPy, for x in the support
    numpyro: Callable[..., Any]  # (numpyro.distributions, *parameters); improper priors use ImproperUniform
    scipy: Callable[..., tuple[Any, ...]] | None = None  # the name in scipy.stats, then its arguments
    sample: Callable[..., Any] | None = None  # (rng, batch shape, *parameters), where SciPy has no batched sampler
    tails: Callable[..., tuple[Any, Any]] | None = None  # (xp, x, *parameters): mass below and above, for truncation
    defaults: Mapping[str, str] = field(default_factory=dict)
    forms: tuple[Mapping[str, str], ...] = ()  # PyMC's other parametrisations, as templates for `parameters`

    @property
    def discrete(self) -> bool:
        return self.support.whole

    @property
    def improper(self) -> bool:
        return self.scipy is None and self.sample is None

    def __reduce__(self) -> tuple[Any, ...]:
        return _family, (self.name,)


def _family(name: str) -> Family:
    return FAMILIES[name]


def _normal_tails(xp: Any, z: Any) -> tuple[Any, Any]:
    return special(xp).ndtr(z), special(xp).ndtr(-z)


def _gamma_tails(xp: Any, shape: Any, z: Any) -> tuple[Any, Any]:
    return special(xp).gammainc(shape, z), special(xp).gammaincc(shape, z)


def _student_tails(xp: Any, nu: Any, z: Any) -> tuple[Any, Any]:
    # The incomplete beta function has no gradient at z = 0, so a straight line stands in next to it.
    central = xp.abs(z) < 1e-4
    peak = xp.exp(-special(xp).betaln(nu / 2, 0.5)) / xp.sqrt(nu)
    outer = special(xp).betainc(nu / 2, 0.5, nu / (nu + xp.where(central, 1, z) ** 2)) / 2
    below = xp.where(central, 0.5 + peak * z, xp.where(z < 0, outer, 1 - outer))
    return below, xp.where(central, 0.5 - peak * z, xp.where(z < 0, 1 - outer, outer))


def _log_categorical(x: Any, p: Any) -> Any:
    return np.log(np.sum(p * (np.arange(p.shape[-1]) == np.asarray(x)[..., None]), -1))


def _sample_dirichlet(rng: np.random.Generator, shape: tuple[int, ...], a: Any) -> Any:
    rows = np.broadcast_to(a, (*shape, a.shape[-1]))
    return np.reshape([rng.dirichlet(row) for row in rows.reshape(-1, a.shape[-1])], rows.shape)


def _improper(name: str, support: Domain, log_density: Callable[[Any], Any]) -> Family:
    constraint = "real" if support is REAL else "positive"
    return Family(
        name, {}, support, log_density, lambda d: d.ImproperUniform(getattr(d.constraints, constraint), (), ())
    )


_LOGIT = ({"p": "invlogit({logit_p})"},)
_PRECISION = ({"sigma": "{tau} ** -0.5"},)
_STANDARD = {"mu": "0", "sigma": "1"}

_TABLE = [
    Family(
        "Uniform", {"lower": REAL, "upper": REAL}, REAL,
        log_density=lambda x, lower, upper: -np.log(upper - lower),
        numpyro=lambda d, lower, upper: d.Uniform(lower, upper),
        scipy=lambda lower, upper: ("uniform", lower, upper - lower),
        defaults={"lower": "0", "upper": "1"},
    ),
    Family(
        "Beta", {"alpha": POSITIVE, "beta": POSITIVE}, UNIT,
        log_density=lm.log_beta_density,
        numpyro=lambda d, a, b: d.Beta(a, b),
        scipy=lambda a, b: ("beta", a, b),
        tails=lambda xp, x, a, b: (special(xp).betainc(a, b, x), special(xp).betainc(b, a, 1 - x)),
        forms=({"alpha": "{mu} * {nu}", "beta": "(1 - {mu}) * {nu}"},),
    ),
    Family(
        "Gamma", {"alpha": POSITIVE, "beta": POSITIVE}, POSITIVE,
        log_density=lm.log_gamma_density,
        numpyro=lambda d, a, b: d.Gamma(a, b),
        scipy=lambda a, b: ("gamma", a, 0, 1 / b),
        tails=lambda xp, x, a, b: _gamma_tails(xp, a, b * x),
        forms=({"alpha": "({mu} / {sigma}) ** 2", "beta": "{mu} / {sigma} ** 2"},),
    ),
    Family(
        "InverseGamma", {"alpha": POSITIVE, "beta": POSITIVE}, POSITIVE,
        log_density=lambda x, a, b: lm.log_gamma_density(1 / x, a, b) - 2 * np.log(x),
        numpyro=lambda d, a, b: d.InverseGamma(a, b),
        scipy=lambda a, b: ("invgamma", a, 0, b),
        tails=lambda xp, x, a, b: _gamma_tails(xp, a, b / x)[::-1],
    ),
    Family(
        "Exponential", {"lam": POSITIVE}, NON_NEGATIVE,
        log_density=lambda x, lam: np.log(lam) - lam * x,
        numpyro=lambda d, lam: d.Exponential(lam),
        scipy=lambda lam: ("expon", 0, 1 / lam),
        tails=lambda xp, x, lam: (-xp.expm1(-lam * x), xp.exp(-lam * x)),
        forms=({"lam": "1 / {scale}"},),
    ),
    Family(
        "Normal", {"mu": REAL, "sigma": POSITIVE}, REAL,
        log_density=lm.log_normal_density,
        numpyro=lambda d, mu, sigma: d.Normal(mu, sigma),
        scipy=lambda mu, sigma: ("norm", mu, sigma),
        tails=lambda xp, x, mu, sigma: _normal_tails(xp, (x - mu) / sigma),
        defaults=_STANDARD, forms=_PRECISION,
    ),
    Family(
        "HalfNormal", {"sigma": POSITIVE}, NON_NEGATIVE,
        log_density=lambda x, sigma: lm.log_normal_density(x, 0, sigma) + np.log(2),
        numpyro=lambda d, sigma: d.HalfNormal(sigma),
        scipy=lambda sigma: ("halfnorm", 0, sigma),
        tails=lambda xp, x, sigma: (special(xp).erf(x / sigma / 2**0.5), special(xp).erfc(x / sigma / 2**0.5)),
        defaults={"sigma": "1"}, forms=_PRECISION,
    ),
    Family(
        "LogNormal", {"mu": REAL, "sigma": POSITIVE}, POSITIVE,
        log_density=lambda x, mu, sigma: lm.log_normal_density(np.log(x), mu, sigma) - np.log(x),
        numpyro=lambda d, mu, sigma: d.LogNormal(mu, sigma),
        scipy=lambda mu, sigma: ("lognorm", sigma, 0, np.exp(mu)),
        tails=lambda xp, x, mu, sigma: _normal_tails(xp, (xp.log(x) - mu) / sigma),
        defaults=_STANDARD, forms=_PRECISION,
    ),
    Family(
        "StudentT", {"nu": POSITIVE, "mu": REAL, "sigma": POSITIVE}, REAL,
        log_density=lm.log_student_density,
        numpyro=lambda d, nu, mu, sigma: d.StudentT(nu, mu, sigma),
        scipy=lambda nu, mu, sigma: ("t", nu, mu, sigma),
        tails=lambda xp, x, nu, mu, sigma: _student_tails(xp, nu, (x - mu) / sigma),
        defaults=_STANDARD,
    ),
    Family(
        "Cauchy", {"alpha": REAL, "beta": POSITIVE}, REAL,
        log_density=lambda x, a, b: lm.log_student_density(x, 1, a, b),
        numpyro=lambda d, a, b: d.Cauchy(a, b),
        scipy=lambda a, b: ("cauchy", a, b),
        tails=lambda xp, x, a, b: (xp.arctan2(b, a - x) / np.pi, xp.arctan2(b, x - a) / np.pi),
    ),
    Family(
        "HalfCauchy", {"beta": POSITIVE}, NON_NEGATIVE,
        log_density=lambda x, b: lm.log_student_density(x, 1, 0, b) + np.log(2),
        numpyro=lambda d, b: d.HalfCauchy(b),
        scipy=lambda b: ("halfcauchy", 0, b),
        tails=lambda xp, x, b: (2 * xp.arctan2(x, b) / np.pi, 2 * xp.arctan2(b, x) / np.pi),
    ),
    Family(
        "Dirichlet", {"a": POSITIVES}, SIMPLEX,
        log_density=lm.log_dirichlet_density,
        numpyro=lambda d, a: d.Dirichlet(a),
        sample=_sample_dirichlet,
    ),
    Family(
        "Bernoulli", {"p": UNIT}, BINARY,
        log_density=lambda x, p: np.where(x == 1, np.log(p), np.log1p(-p)),
        numpyro=lambda d, p: d.Bernoulli(p),
        scipy=lambda p: ("bernoulli", p),
        forms=_LOGIT,
    ),
    Family(
        "Binomial", {"n": COUNT, "p": UNIT}, COUNT,
        log_density=lm.log_binomial,
        numpyro=lambda d, n, p: d.Binomial(n, p),
        scipy=lambda n, p: ("binom", n, p),
        forms=_LOGIT,
    ),
    Family(
        "BetaBinomial", {"alpha": POSITIVE, "beta": POSITIVE, "n": COUNT}, COUNT,
        log_density=lm.log_beta_binomial,
        numpyro=lambda d, a, b, n: d.BetaBinomial(a, b, n),
        scipy=lambda a, b, n: ("betabinom", n, a, b),
    ),
    Family(
        "Poisson", {"mu": NON_NEGATIVE}, COUNT,
        log_density=lm.log_poisson,
        numpyro=lambda d, mu: d.Poisson(mu),
        scipy=lambda mu: ("poisson", mu),
    ),
    Family(
        "NegativeBinomial", {"mu": POSITIVE, "alpha": POSITIVE}, COUNT,
        log_density=lm.log_negative_binomial,
        numpyro=lambda d, mu, alpha: d.NegativeBinomial2(mu, alpha),
        scipy=lambda mu, alpha: ("nbinom", alpha, alpha / (mu + alpha)),
        forms=({"mu": "{n} * (1 - {p}) / {p}", "alpha": "{n}"},),
    ),
    Family(
        "Categorical", {"p": SIMPLEX}, COUNT,
        log_density=_log_categorical,
        numpyro=lambda d, p: d.Categorical(p),
        sample=lambda rng, shape, p: rng.multinomial(1, p, size=shape or None).argmax(-1),
    ),
    Family(
        "Multinomial", {"n": COUNT, "p": SIMPLEX}, COUNTS,
        log_density=lm.log_multinomial,
        numpyro=lambda d, n, p: d.Multinomial(n, p),
        sample=lambda rng, shape, n, p: rng.multinomial(n, p, size=shape or None),
    ),
    _improper("Flat", REAL, np.zeros_like),
    _improper("HalfFlat", POSITIVE, np.zeros_like),
    _improper("Jeffreys", POSITIVE, lambda x: -np.log(x)),
]  # fmt: skip

FAMILIES = {family.name: family for family in _TABLE}
