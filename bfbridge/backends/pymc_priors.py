"""Decides what each PyMC prior's mass is: one, a known constant, unknown, or infinite."""

import math
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
import pymc as pm
from pymc.distributions import transforms
from pymc.logprob.transforms import (
    ChainedTransform,
    CircularTransform,
    LogOddsTransform,
    LogTransform,
    SimplexTransform,
)
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable
from scipy import special

from bfbridge.backends import refusals
from bfbridge.backends.pytensor_graphs import PYTHON, Variable, constant, uncompiled
from bfbridge.errors import ModelError
from bfbridge.formatting import parameter_text
from bfbridge.target import Bijection, bijections

_POSITIVE = (
    "HalfNormal",
    "HalfCauchy",
    "HalfStudentT",
    "HalfFlat",
    "Exponential",
    "Gamma",
    "InverseGamma",
    "LogNormal",
)


class Prior(NamedTuple):
    kind: Literal["normalised", "restricted", "custom", "improper"] = "normalised"
    log_correction: float = 0.0  # added to the log density
    mend: str = ""
    sort: int = 0  # 1 or -1 if forward draws are to be sorted up or down


def family(rv: Variable) -> str:
    name = type(rv.owner.op).__name__.strip("_").removesuffix("RV")
    return {"InvGamma": "InverseGamma", "PyMCBeta": "Beta", "BetaClipped": "Beta"}.get(name, name)


def parameters(rv: Variable) -> list[Variable]:
    op = rv.owner.op
    if isinstance(op, RandomVariable) or getattr(op, "extended_signature", None):
        return list(op.dist_params(rv.owner))
    return [each for each in rv.owner.inputs if isinstance(each, TensorVariable)]


def describe(rv: Variable) -> str:
    """PyMC's own text, which gives Gamma and Exponential by their scale."""
    values = [
        constant(each) if each.dtype[:3] in ("flo", "int") else None
        for each in parameters(rv)
        if hasattr(each, "dtype")
    ]
    texts = [parameter_text(value if isinstance(value, np.ndarray) else None) for value in values]
    if family(rv) == "Truncated":
        return f"{type(rv.owner.op.base_rv_op).__name__.removesuffix('RV')} truncated to [{texts[-2]}, {texts[-1]}]"
    if family(rv) in ("Gamma", "Exponential"):
        texts[-1] = f"scale={texts[-1]}"
    return f"{family(rv)}({', '.join(texts)})"


def _inner_ops(rv: Variable, model_rvs: list[Variable]) -> list[Any]:
    """The variable's op, and those of the unnamed distributions that it is built from."""
    others = [each for each in model_rvs if each is not rv]
    return [each.owner.op for each in ancestors([rv], blockers=others) if each.owner and each not in others]


def has_custom_density(rv: Variable, model_rvs: list[Variable]) -> bool:
    def is_custom(op: Any) -> bool:
        if not isinstance(op, pm.logprob.abstract.MeasurableOp):
            return False
        if isinstance(op, pm.distributions.custom.CustomSymbolicDistRV):
            return (
                type(op) in pm.logprob.abstract._logprob.registry
            )  # dist= derives its density, unless logp= is given.
        return isinstance(op, pm.distributions.custom.CustomDistRV) or not type(op).__module__.startswith(
            ("pymc", "pytensor", "abc")
        )

    return any(map(is_custom, _inner_ops(rv, model_rvs)))


def refuse_random_density(rv: Variable) -> None:
    kinds = [kind.__name__ for kind in type(rv.owner.op).__mro__]
    if "MinibatchRandomVariable" in kinds:
        raise ModelError(
            f"'{rv.name}' has total_size, which scales up a sample of the data. Observe all of the data, without it."
        )
    if "SimulatorRV" in kinds:
        raise ModelError(
            f"'{rv.name}' is a Simulator, whose likelihood is a random stand-in. Give it an explicit likelihood."
        )


def known_bijection(transform: Any) -> Bijection | None:
    """Ours where PyMC's has no parameters. A circular variable gets one period in place of the whole line."""
    known = {
        type(None): bijections.IDENTITY,
        LogTransform: bijections.POSITIVE,
        LogOddsTransform: bijections.interval(0.0, 1.0),
        CircularTransform: bijections.interval(-np.pi, np.pi),
        SimplexTransform: bijections.SIMPLEX,
    }
    return (
        bijections.PACKED_CHOLESKY
        if isinstance(transform, transforms.CholeskyCovPacked)
        else known.get(type(transform))
    )


def integers(rv: Variable) -> tuple[float, float]:
    """The range of a discrete variable."""
    name, given = family(rv), parameters(rv)
    if getattr(rv.owner.op, "ndim_supp", 0) and name != "DiscreteMarkovChain":
        raise refusals.tied_counts(rv.name, name)

    def extreme(variable: Variable, sign: int) -> float:
        value = constant(variable)
        return sign * np.inf if value is None else float(sign * np.max(sign * value))

    if name == "Bernoulli":
        return 0, 1
    if name == "DiscreteUniform":
        return extreme(given[0], -1), extreme(given[1], 1)
    if name in ("Binomial", "BetaBinomial"):
        return 0, extreme(given[0], 1)
    if name in ("Categorical", "DiscreteMarkovChain"):
        return 0, static_shape(given[0])[-1] - 1
    if name == "Truncated":
        return extreme(given[-2], -1), extreme(given[-1], 1)
    counts = {"Poisson": 0, "NegBinomial": 0, "HyperGeometric": 0, "DiscreteWeibull": 0, "Geometric": 1}
    return counts.get(name, -np.inf), np.inf


def static_shape(variable: Variable) -> tuple[int, ...]:
    if None not in variable.type.shape:
        return variable.type.shape
    (shape,) = pm.pytensorf.constant_fold([variable.shape], raise_not_constant=False)
    return tuple(int(size) for size in (shape if isinstance(shape, np.ndarray) else shape.eval(mode=PYTHON)))


def _log_lkj_constant(n: int, eta: float) -> float:
    k = np.arange(1, n)
    return float(
        (k / 2 * np.log(np.pi) + special.gammaln(eta + (n - 1 - k) / 2) - special.gammaln(eta + (n - 1) / 2)).sum()
    )


@cache
def _lkj_sign_is_wrong() -> bool:
    """At n = 2 and eta = 1 the correlation is uniform, so its density is 1/2. PyMC 5 says 2."""
    rv = pm.LKJCorr.dist(n=2, eta=1)
    with uncompiled():
        return bool(pm.logp(rv, np.zeros(1) if rv.ndim == 1 else np.eye(2)).eval(mode=PYTHON).sum() > 0.5)


def _lkj(rv: Variable) -> Prior:
    given = [each for each in rv.owner.inputs if getattr(each, "ndim", None) is not None and hasattr(each, "dtype")]
    if family(rv) == "LKJCholeskyCov":
        n, eta, spread = given[-3:]
        if (
            spread.owner
            and transforms._default_transform(spread.owner.op, spread) is None
            and family(spread) not in _POSITIVE
        ):
            raise ModelError(
                f"The sd_dist of '{rv.name}' allows negative values, so the prior loses mass. "
                "Use a positive distribution, such as HalfNormal."
            )
    else:
        n, eta = given[-2:]
    if not _lkj_sign_is_wrong():
        return Prior()
    if constant(eta) is None:
        raise ModelError(
            f"The eta of '{rv.name}' is random, which this PyMC release cannot score. Fix it, or upgrade to PyMC 6."
        )
    correction = -2 * _log_lkj_constant(int(np.ravel(constant(n))[0]), float(np.ravel(constant(eta))[0]))
    return Prior(log_correction=correction, mend="this PyMC release adds the LKJ constant where it should subtract it")


def _spatial(rv: Variable) -> Prior:
    name, given = family(rv), parameters(rv)
    weights = constant(given[1 if name == "CAR" else 0])
    if weights is None:
        raise ModelError(
            f"The adjacency matrix of '{rv.name}' is random, so its missing constant is too. Fix the matrix."
        )
    weights = weights.reshape(weights.shape[-2:])
    size, degrees = len(weights), weights.sum(0)
    if name == "CAR":
        log_mass = size / 2 * np.log(2 * np.pi) - np.log(degrees).sum() / 2
        return Prior(log_correction=-log_mass, mend="PyMC's CAR density omits its constant")
    sigma, eigenvalues = constant(given[1]), np.linalg.eigvalsh(np.diag(degrees) - weights)[1:]
    if sigma is None:
        raise ModelError(
            f"'{rv.name}' is an ICAR with a random sigma, which its density leaves unnormalised. "
            "Keep sigma=1 and multiply the variable by your scale."
        )
    if eigenvalues[0] < 1e-9:
        raise ModelError(
            f"'{rv.name}' is an ICAR on a graph that is not connected, so it is improper. Use one ICAR for each part."
        )
    log_mass = (size - 1) / 2 * np.log(2 * np.pi * float(sigma.item()) ** 2) - (
        np.log(size) + np.log(eigenvalues).sum()
    ) / 2
    return Prior(log_correction=-log_mass, mend="PyMC's ICAR density omits its constant")


def _is_exchangeable(rv: Variable) -> bool:
    """Whether the elements along the last axis are independent and alike."""

    def is_flat(parameter: Variable) -> bool:
        value = constant(parameter)
        if not parameter.ndim or parameter.type.shape[-1] == 1:
            return True
        return value is not None and bool((value == value[..., :1]).all())

    return is_elementwise(rv) and all(map(is_flat, parameters(rv)))


def is_elementwise(rv: Variable) -> bool:
    return getattr(rv.owner.op, "ndim_supp", None) == 0 and not family(rv).startswith(("CustomDist", "PartialObserved"))


def classify(rv: Variable, transform: Any, shape: tuple[int, ...], model_rvs: list[Variable]) -> Prior:
    name, op = family(rv), rv.owner.op
    inner = {type(each).__name__.strip("_") for each in _inner_ops(rv, model_rvs)}
    if not rv.dtype.startswith(("int", "uint", "bool")) and (
        name == "Censored" or "Hurdle" in name or "DiracDeltaRV" in inner
    ):
        raise refusals.point_masses(rv.name, name)
    if inner & {"FlatRV", "HalfFlatRV"}:
        return Prior("improper")
    if name == "Wishart" and transform is None:
        raise ModelError(
            f"'{rv.name}' is a Wishart with no transform, so its entries are not tied into a covariance "
            "matrix. Use LKJCholeskyCov or WishartBartlett."
        )
    if name in ("LKJCorr", "LKJCholeskyCov"):
        return _lkj(rv)
    if name in ("CAR", "ICAR"):
        return _spatial(rv)
    if has_custom_density(rv, model_rvs):
        return Prior("custom")
    steps = transform.transform_list if isinstance(transform, ChainedTransform) else [transform]
    default = transforms._default_transform(op, rv)
    # Interval transforms differ only in their closures, and the default's reads the variable's own parameters.
    is_default = type(steps[0]) is type(default) and getattr(
        getattr(steps[0], "args_fn", None), "__qualname__", 0
    ) == getattr(getattr(default, "args_fn", None), "__qualname__", 0)
    extra = steps[1:] if is_default else steps
    if len(extra) == 1 and isinstance(extra[0], transforms.Ordered):
        sort = 1 if extra[0].ascending else -1
        if not extra[0].positive and _is_exchangeable(rv):
            orderings = math.prod(shape[:-1]) * math.lgamma(shape[-1] + 1)
            return Prior(
                log_correction=orderings, mend="its ordered transform keeps only one ordering of the prior", sort=sort
            )
        return Prior("restricted")
    return Prior("restricted" if any(step is not None for step in extra) else "normalised")
