"""Assertions and quadrature that the tests share."""

import numpy as np
from scipy import integrate

import bfbridge as bfb

BACKENDS = ["pymc", "numpyro"]


def estimate(model, **options):
    return bfb.evidence(model, **{"random_seed": 1, "progressbar": False} | options)


def factor(alternative, null, **options):
    return bfb.bayes_factor(alternative, null, **{"random_seed": 1, "progressbar": False} | options)


def assert_close(result, truth, most=0.015, precision=2e-5):
    """Reliable, within four stated errors of the truth, and with a stated error of at most `most`."""
    value = result.log_bf10 if isinstance(result, bfb.BayesFactor) else result.log_evidence
    assert result.reliable, result.problems
    assert result.error <= most
    assert abs(value - truth) <= 4 * result.error + precision, f"{value} ± {result.error}, but the truth is {truth}"


def log_quad(function, low=-np.inf, high=np.inf):
    return np.log(integrate.quad(function, low, high, limit=200, epsabs=0)[0])


def noted(result, *words):
    return any(all(word in note for word in words) for note in result.notes)
