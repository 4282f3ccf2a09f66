"""The examples and the manual's code run, and give the numbers that the text says."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import bfbridge as bfb
from benchmarks.problem import on_grid, scaled_normal
from bfbridge.cli import main
from tests.checks import assert_close, log_quad

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "docs/tutorial.md", "docs/pymc.md", "docs/numpyro.md", "docs/methods.md", "docs/results.md"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", PAGES)
def test_the_code_runs_and_its_commented_values_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["new", "helping"])
    blocks, names = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL), {}
    assert blocks
    for block in blocks:
        exec(block, names)
        for expression, stated in re.findall(r"^([^#\n=]+?)  # (-?[\d.]+)$", block, re.MULTILINE):
            decimals = len(stated.partition(".")[2])
            assert eval(expression, names) == pytest.approx(float(stated), abs=10**-decimals), expression


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in dir(bfb) if getattr(bfb, name) and not re.search(rf"`{name}\b", page)] == []


def test_the_pymc_example():
    names = runpy.run_path(str(ROOT / "examples/pymc_regression.py"))
    x, y = names["dose"], names["response"]

    def truth(covariance):
        return on_grid(
            lambda t: scaled_normal(y, covariance, 1.0, np.exp(t)) + stats.halfnorm.logpdf(np.exp(t)) + t, (-2, 1)
        )

    assert_close(names["result"], truth(1 + 0.25 * np.outer(x, x)) - truth(np.ones((50, 50))))


def test_the_numpyro_example():
    names = runpy.run_path(str(ROOT / "examples/numpyro_counts.py"))
    y, prior = names["counts"], stats.gamma(2, scale=2)

    def log_f(a, b):
        mean, size = np.exp(a)[..., None], np.exp(b)[..., None]
        return (
            stats.nbinom.logpmf(y, size, size / (size + mean)).sum(-1)
            + prior.logpdf(np.exp(a))
            + a
            + stats.norm.logpdf(b, 1)
        )

    null = log_quad(lambda mean: prior.pdf(mean) * stats.poisson.pmf(y, mean).prod(), 0, 12)
    assert_close(names["result"], on_grid(log_f, (-2, 5), (-5, 7)) - null)
