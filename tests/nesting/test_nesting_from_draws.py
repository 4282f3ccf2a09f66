"""Density and mass ratios from draws alone, and the picture."""

import numpy as np
import numpyro.distributions as dist
import pymc as pm
import pytest
from matplotlib.figure import Figure
from scipy import signal, stats

import bfbridge as bfb
from bfbridge import stacks

SHAPE = (4, 1000)


def fit_of(posterior, prior=None, seed=0, memory=0.4):
    """Exact draws, with about the autocorrelation of NUTS."""
    rng = np.random.default_rng(seed)

    def chains(distribution):
        normal = signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.standard_normal((4, 1200)))[:, 200:]
        return distribution.ppf(stats.norm.cdf(normal))

    groups = {"posterior": {name: chains(each) for name, each in posterior.items()}}
    if prior:
        groups["prior"] = {name: each.rvs((1, 4000), random_state=rng) for name, each in prior.items()}
    return stacks.to_arviz(groups, {}, {})


def agrees(found, truth, most=0.15):
    assert found.reliable and found.bound is None and found.error < most, found
    assert abs(found.log_bf10 - truth) < 4 * found.error, (found, truth)


@pytest.mark.parametrize(
    ("posterior", "prior", "value"),
    [
        (stats.beta(61, 41), stats.uniform(), 0.5),
        (stats.beta(1, 21), stats.uniform(), 0.0),
        (stats.norm(0.3, 0.3), stats.cauchy(0, 0.707), 0.0),
    ],
)
def test_accuracy_and_stated_errors_over_ten_seeds(posterior, prior, value):
    found = [bfb.savage_dickey(fit_of({"x": posterior}, {"x": prior}, seed), "x", value) for seed in range(10)]
    misses = np.array([each.log_bf10 for each in found]) - (prior.logpdf(value) - posterior.logpdf(value))
    assert np.sqrt(np.mean(misses**2)) < 0.1
    assert all(not each.bound and abs(miss) < 4 * each.error for miss, each in zip(misses, found, strict=True))


def test_autocorrelation_widens_the_error():
    fits = (fit_of({"x": stats.norm(1)}, memory=memory) for memory in (0.0, 0.9))
    quick, slow = (bfb.savage_dickey(fit, "x", prior=stats.norm()).error for fit in fits)
    assert slow > 2 * quick


@pytest.mark.parametrize("method", ["auto", "kde", "window"])
def test_a_null_beyond_the_draws_gives_a_true_bound(method):
    found = bfb.savage_dickey(fit_of({"p": stats.beta(91, 11)}), "p", 0.5, prior=stats.uniform(), method=method)
    assert found.bound == "lower" and np.log(10) < found.log_bf10 < 34.2 and "bound" in found.notes[0]


@pytest.mark.parametrize("method", ["density", "kde", "window"])
@pytest.mark.parametrize("library", ["scipy", "pymc", "numpyro"])
def test_priors_from_each_library_and_the_textbook_methods(library, method):
    prior = {"scipy": stats.cauchy, "pymc": pm.Cauchy.dist, "numpyro": dist.Cauchy}[library](0.0, 0.7)
    found = bfb.savage_dickey(fit_of({"x": stats.norm(0.3, 0.3)}), "x", prior=prior, method=method)
    agrees(found, stats.cauchy.logpdf(0, 0, 0.7) - stats.norm.logpdf(0, 0.3, 0.3))


def test_joint_and_derived_nulls_and_the_table():
    fit = fit_of({"a": stats.norm(0.5, 0.5), "1|g": stats.norm(0, 0.5)}, {"a": stats.norm(), "1|g": stats.norm()})
    each = stats.norm.logpdf(0) - stats.norm.logpdf(0, [0.5, 0], 0.5)
    agrees(bfb.savage_dickey(fit, ["a", "1|g"]), each.sum())
    found = bfb.savage_dickey(fit, "a - 1|g")
    agrees(found, stats.norm.logpdf(0, 0, 2**0.5) - stats.norm.logpdf(0, 0.5, 0.5**0.5))
    assert "not independent" in found.notes[0]
    table = bfb.savage_dickey_table(fit).loc[["a", "1|g"]]
    assert (np.abs(table.log_bf10 - each) < 4 * table.error).all()


def test_regions_by_counting():
    posterior = stats.norm(0.3, 0.3)
    fit, options = fit_of({"x": posterior}), {"prior": stats.norm(), "random_seed": 0}
    agrees(bfb.hypothesis(fit, "x > 0", against="complement", **options), posterior.logsf(0) - posterior.logcdf(0))
    truth = np.log(2) + posterior.logsf(0) + stats.norm.logpdf(0) - posterior.logpdf(0)
    agrees(bfb.hypothesis(fit, "x > 0", against=0, **options), truth)
    far = bfb.hypothesis(fit, "x < -1.5", **options)
    assert far.bound == "upper" and posterior.logcdf(-1.5) - stats.norm.logcdf(-1.5) < far.log_bf10 < 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"var": "q"}, "no variable 'q'"),
        ({"var": "p > 0.5"}, "hypothesis"),
        ({"var": "p", "value": np.nan}, "finite"),
        ({"var": "p"}, "is zero"),
        ({"var": "p", "prior": stats.beta(0.5, 0.5)}, "is infinite"),
        ({"var": "p", "prior": stats.beta(0.5, 0.5).rvs(4000, random_state=0)}, "infinite"),
        ({"var": "p", "method": "conditional"}, "model="),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(bfb.ModelError, match=message):
        bfb.savage_dickey(fit_of({"p": stats.beta(2, 9)}, {"p": stats.beta(2, 2)}), **arguments)


def test_the_picture_of_a_saved_result_marks_both_ordinates(tmp_path):
    bfb.savage_dickey(fit_of({"x": stats.norm(0.3, 0.3)}), "x", prior=stats.norm()).save(tmp_path / "ratio.json")
    ax = bfb.plot_savage_dickey(bfb.load_result(tmp_path / "ratio.json"), ax=Figure().subplots())
    heights = [line.get_ydata()[0] for line in ax.get_legend_handles_labels()[0]]
    np.testing.assert_allclose(heights, [stats.norm.pdf(0), stats.norm.pdf(0, 0.3, 0.3)], rtol=0.1)


def test_the_error_covers_a_cusp():
    prior, posterior = stats.laplace(0, 3), stats.laplace(0, 1)
    found = [bfb.savage_dickey(fit_of({"x": posterior}, seed=seed), "x", prior=prior) for seed in range(10)]
    assert all(abs(each.log_bf10 + np.log(3)) <= 4 * each.error for each in found)
