import math
import subprocess
import sys
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

import bfbridge as bfb
from bfbridge.errors import ModelError
from bfbridge.spec import Spec, library, load

quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)
BINOMIAL = {"k": "Binomial(n, p)"}


def one(data, observe, **priors):
    """A hypothesis of a spec that has no other."""
    return Spec(data, observe, {"only": priors})["only"]


def exact(data, observe, **priors):
    return one(data, observe, **priors).exact().log_evidence


def log_quad(log_f, lower, upper, peak=None):
    top = log_f((lower + upper) / 2 if peak is None else peak)
    return top + math.log(integrate.quad(lambda x: math.exp(log_f(x) - top), lower, upper, epsabs=0, epsrel=1e-9)[0])


@pytest.mark.parametrize(
    ("name", "bf10", "p_value"),
    [
        ("helping", 3.2206, 0.0414),
        ("chance", 2**36 / (37 * math.comb(36, 20)), 0.6177),
        ("coin", 1024 / 110, 0.0215),
        ("assistants", 21 * math.comb(20, 10) / 121, None),
        ("contingency_rows_fixed", 32065.1, None),
        ("contingency_total_fixed", 46006.4, None),
    ],
)
def test_textbook_cases(name, bf10, p_value):
    null, alternative = load(library()[name]).values()
    assert alternative.exact().log_evidence - null.exact().log_evidence == pytest.approx(math.log(bf10), abs=1e-4)
    assert null.p_value() == (p_value and pytest.approx(p_value, abs=5e-5))


@quick
@given(st.integers(0, 300), st.integers(0, 300), st.floats(0.01, 100), st.floats(0.01, 100))
def test_one_count_against_scipy(k, extra, a, b):
    data = {"k": k, "n": k + extra, "a": a, "b": b}
    assert exact(data, BINOMIAL, p="Beta(a, b)") == pytest.approx(stats.betabinom.logpmf(k, k + extra, a, b), abs=1e-9)
    negative_binomial = stats.nbinom.logpmf(k, a, b / (b + 1))
    assert exact(data, {"k": "Poisson(mu)"}, mu="Gamma(a, b)") == pytest.approx(negative_binomial, abs=1e-9)


@pytest.mark.parametrize("k", [0, 1, 123_456_789, 500_000_000, 10**9 - 1, 10**9])
def test_a_billion_trials(k):
    assert exact({"k": k, "n": 10**9}, BINOMIAL, p="Beta(1, 1)") == pytest.approx(-math.log(10**9 + 1), abs=1e-9)


def test_point_null_at_a_billion_trials():
    def log_factorial(n):  # Stirling's series, whose next term is below 1e-25 here
        return n * Decimal(n).ln() - n + Decimal(2 * math.pi * n).ln() / 2 + 1 / Decimal(12 * n)

    k, n = 500_040_000, 10**9
    with localcontext(prec=40):
        truth = log_factorial(n) - log_factorial(k) - log_factorial(n - k) - n * Decimal(2).ln()
    null = one({"k": k, "n": n}, BINOMIAL, p=0.5)
    assert null.exact().log_evidence == pytest.approx(float(truth), abs=1e-9)
    assert null.p_value() == pytest.approx(2 * stats.norm.sf((k - 0.5 - n / 2) / math.sqrt(n / 4)), abs=1e-8)


@pytest.mark.parametrize(("k", "n"), [(15, 20), (2000, 2000), (2900, 3000), (2700, 5000), (100, 5000)])
def test_one_sided_rate_into_the_far_tail(k, n):
    # The mass of Beta(k + 1, n - k + 1) below 1/2 is a binomial tail, summed here in whole numbers.
    tail = sum(math.comb(n + 1, j) for j in range(k + 1, n + 2))
    truth = math.log(tail) - n * math.log(2) - math.log(n + 1)
    for priors in (
        {"p": "Beta(1, 1, upper=0.5)"},
        {"p": "Uniform(0, 0.5)"},
        {"p": "Beta(1, 1)", "constraint": "p < 0.5"},
    ):
        assert exact({"k": k, "n": n}, BINOMIAL, **priors) == pytest.approx(truth, abs=1e-8)
    mirrored = exact({"k": n - k, "n": n}, BINOMIAL, p="Beta(1, 1, lower=0.5)")
    assert mirrored == pytest.approx(truth, abs=1e-8)


@pytest.mark.parametrize(("k", "lower", "upper"), [(7, 0.5, 2), (3000, 1, 2), (0, 400, 401), (10**7, 4.98e6, 4.99e6)])
def test_truncated_poisson_rate(k, lower, upper):
    prior = stats.gamma(2, scale=upper)
    peak = min(max(k / 2, lower), upper)
    joint = log_quad(lambda x: stats.poisson.logpmf(k, 2 * x) + prior.logpdf(x), lower, upper, peak)
    found = exact({"k": k}, {"k": "Poisson(2 * r)"}, r=f"Gamma(2, 1 / {upper}, lower={lower}, upper={upper})")
    assert found == pytest.approx(joint - math.log(prior.cdf(upper) - prior.cdf(lower)), abs=1e-6)


@pytest.mark.parametrize(
    ("k", "n"), [((3, 7), (10, 12)), ((10, 0), (10, 10)), ((900, 100), (1000, 1000)), ((1, 700), (2, 2000))]
)
def test_ordered_rates(k, n):
    def beta(a, b):
        return Fraction(math.factorial(a - 1) * math.factorial(b - 1), math.factorial(a + b - 1))

    (a1, a2), (b1, b2) = (x + 1 for x in k), (m - x + 1 for x, m in zip(k, n, strict=True))
    mass = sum(beta(a1 + i, b1 + b2) / ((b2 + i) * beta(1 + i, b2)) for i in range(a2)) / beta(a1, b1)
    truth = math.log(2 * mass.numerator) - math.log(mass.denominator) - math.log((n[0] + 1) * (n[1] + 1))
    found = exact({"k": k, "n": n, "g": ["A", "B"]}, BINOMIAL, p="Beta(1, 1, by=g)", constraint="p['B'] > p['A']")
    assert found == pytest.approx(truth, abs=1e-8)


def test_ordered_rates_at_a_billion_trials():
    data = {"k": [500_000_000, 500_020_000], "n": 10**9, "g": ["A", "B"]}
    truth = math.log(2) + stats.norm.logcdf(20_000 / math.sqrt(10**9 / 2)) - 2 * math.log(10**9)
    assert exact(data, BINOMIAL, p="Beta(1, 1, by=g)", constraint="p['A'] < p['B']") == pytest.approx(truth, abs=1e-7)


def test_ordered_poisson_rates():
    data = {"k": [9, 4], "g": ["A", "B"], "t": [1.0, 2.0]}
    mass = integrate.quad(lambda x: stats.gamma.pdf(x, 6, scale=1 / 3) * stats.gamma.cdf(x, 11, scale=1 / 2), 0, 30)[0]
    truth = stats.nbinom.logpmf([9, 4], 2, [1 / 2, 1 / 3]).sum() + math.log(2 * mass)
    found = exact(data, {"k": "Poisson(r * t)"}, r="Gamma(2, 1, by=g)", constraint="r['B'] > r['A']")
    assert found == pytest.approx(truth, abs=1e-7)


def test_ties_mixtures_of_fixed_and_free_rates_and_complements():
    data = {"k": [3, 8, 5, 1], "n": 10, "g": ["B", "C", "A", "B"]}
    choose = sum(math.log(math.comb(10, k)) for k in data["k"])
    pooled = special.betaln(11, 24) - special.betaln(2, 3)
    tied = exact(data, BINOMIAL, p="Beta(2, 3, by=g, tie=['A', 'B'])")
    assert tied == pytest.approx(choose + pooled + special.betaln(10, 5) - special.betaln(2, 3), abs=1e-10)
    mixed = exact(data, BINOMIAL, q="Beta(3, 2)", p="where(g == 'C', 0.5, 1 - q)")
    assert mixed == pytest.approx(choose + pooled - 10 * math.log(2), abs=1e-10)


def test_dirichlet_multinomial():
    data = {"counts": [4, 0, 9], "a": [0.5, 2, 3]}
    truth = stats.dirichlet_multinomial.logpmf(data["counts"], data["a"], 13)
    assert exact(data, {"counts": "Multinomial(13, p)"}, p="Dirichlet(a)") == pytest.approx(truth, abs=1e-10)
    urn = math.log(1 / 3 * 2 / 4 * 1 / 5)
    assert exact({"y": [2, 2, 0]}, {"y": "Categorical(p)"}, p="Dirichlet([1, 1, 1])") == pytest.approx(urn, abs=1e-12)


def test_hierarchical_normal_regression():
    rng = np.random.default_rng(1)
    g, x, y, se = rng.integers(4, size=12), rng.normal(size=12), rng.normal(size=12), rng.uniform(0.5, 2, 12)
    found = exact(
        {"g": g, "x": x, "y": y, "se": se},
        {"y": "Normal(a + b * x / 2, se)"},
        m="Normal(1, 3)",
        a="Normal(m, 0.7, by=g)",
        b="Normal(-1, 2)",
    )
    covariance = 9 + 0.49 * (g[:, None] == g) + np.outer(x, x) + np.diag(se**2)
    assert found == pytest.approx(stats.multivariate_normal(1 - x / 2, covariance).logpdf(y), abs=1e-10)


@pytest.mark.parametrize("y", [0.8, -60.0])
def test_one_sided_and_flat_normal(y):
    truth = log_quad(lambda m: stats.norm.logpdf(y, m) + stats.halfnorm.logpdf(m, scale=2), 0, 12, max(y, 0))
    assert exact({"y": y}, {"y": "Normal(m, 1)"}, m="HalfNormal(2)") == pytest.approx(truth, abs=1e-8)
    flat = exact({"y": [y, 1e9]}, {"y": "Normal(m, 1e9)"}, m="Flat()")
    assert flat == pytest.approx(stats.norm.logpdf(1e9 - y, scale=2**0.5 * 1e9), abs=1e-9)


@pytest.mark.parametrize(
    ("observe", "priors"),
    [
        ("Binomial(n, p / 2)", {"p": "Beta(1, 1)"}),
        ("Binomial(n, p * q)", {"p": "Beta(1, 1)", "q": "Beta(1, 1)"}),
        ("Binomial(n, p)", {"p": "Beta(a, 1)", "a": "Gamma(2, 1)"}),
        ("Binomial(n, p)", {"p": "Uniform(0, u)", "u": "Beta(2, 1)"}),
        ("Binomial(n, p)", {"p": "Beta(1, 1, by=g)", "constraint": "p[1] < p[2] < p[3]"}),
        ("Binomial(n, p)", {"p": "Beta(1, 1, by=g)", "constraint": "p[1] + 0.1 < p[2]"}),
        ("Binomial(n, p)", {"p": "Beta(1, 1)", "constraint": "p < 0.2 or p > 0.8"}),
        ("Poisson(r + 1)", {"r": "Gamma(1, 1)"}),
        ("Poisson(r + s)", {"r": "Gamma(1, 1)", "s": "Gamma(1, 1)"}),
        ("Normal(m, s)", {"m": "Normal(0, 1)", "s": "HalfNormal(1)"}),
        ("Normal(m, 1, lower=0)", {"m": "Normal(0, 1)"}),
        ("Normal(a + b * n, 1)", {"a": "Normal(0, 1)", "b": "HalfNormal(1)"}),
    ],
)
def test_near_misses_have_no_closed_form(observe, priors):
    assert one({"k": [1, 2, 3], "n": [5, 5, 6], "g": [1, 2, 3]}, {"k": observe}, **priors).exact() is None


def test_impossible_data_is_a_result():
    spec = Spec({"k": 3, "n": 5}, BINOMIAL, {"never": {"p": "Delta(0)"}, "any": {"p": "Beta(1, 1)"}})
    assert spec["never"].exact().log_evidence == -math.inf
    assert spec["never"].p_value() == 0
    assert spec.with_values(k=0)["never"].exact().log_evidence == pytest.approx(0, abs=1e-12)


@quick
@given(st.integers(0, 60), st.integers(1, 60), st.sampled_from([0.5, 0.25, 0.03, 0.9]))
def test_p_values(k, extra, p):
    n = k + extra
    assert one({"k": k, "n": n}, BINOMIAL, p=p).p_value() == pytest.approx(stats.binomtest(k, n, p).pvalue, rel=1e-9)
    masses = stats.poisson.pmf(np.arange(500), n * p)
    poisson = one({"k": k}, {"k": "Poisson(mu)"}, mu=n * p).p_value()
    assert poisson == pytest.approx(masses[masses <= masses[k] * (1 + 1e-7)].sum(), rel=1e-9)


def test_p_value_pools_rows_only_if_they_share_a_rate():
    data = {"y": [1] * 9 + [0], "x": [0.5] * 9 + [0.4]}
    assert one(data, {"y": "Bernoulli(p)"}, p=0.5).p_value() == pytest.approx(22 / 1024)
    assert one(data, {"y": "Bernoulli(p)"}, p="x").p_value() is None
    assert one(data, {"y": "Categorical(p)"}, p=[0.5, 0.5]).p_value() is None


def test_split_at_a_point():
    hypothesis = one({"k": 15, "n": 20}, BINOMIAL, p="Beta(2, 2, lower=0.2)", constraint="p > 0.5")
    split = hypothesis.split_at({"p": 0.75})
    assert split.log_likelihood == pytest.approx(stats.binom.logpmf(15, 20, 0.75), abs=1e-10)
    assert split.log_prior == pytest.approx(stats.beta.logpdf(0.75, 2, 2) + math.log(2), abs=1e-10)
    assert split.log_posterior == pytest.approx(
        stats.beta.logpdf(0.75, 17, 7) - stats.beta.logsf(0.5, 17, 7), abs=1e-10
    )
    assert split.deviance + 2 * split.penalty == pytest.approx(-2 * hypothesis.exact().log_evidence, abs=1e-10)
    with pytest.raises(ModelError, match="outside the prior"):
        hypothesis.split_at({"p": 0.3})


def test_a_million_rows_in_a_thousand_groups():
    rng = np.random.default_rng(0)
    g, y = rng.integers(1000, size=10**6), rng.integers(2, size=10**6)
    successes, trials = np.bincount(g, y), np.bincount(g)
    truth = special.betaln(successes + 1, trials - successes + 1).sum()
    assert exact({"g": g, "y": y}, {"y": "Bernoulli(p)"}, p="Beta(1, 1, by=g)") == pytest.approx(truth, abs=1e-6)


SHARED_FLAT = (
    {"y": [1.0, 4.0], "x": [0, 1]},
    {"y": "Normal(level + step * x, 1)"},
    {"null": {"level": "Flat()", "step": 0}, "free": {"level": "Flat()", "step": "Normal(0, 2)"}},
)


def test_a_shared_flat_prior_gives_a_ratio_and_no_single_evidence():
    spec = Spec(*SHARED_FLAT)
    result = bfb.bayes_factor(spec["free"], spec["null"])
    assert result.log_bf10 == pytest.approx(stats.norm.logpdf(3, 0, 6**0.5) - stats.norm.logpdf(3, 0, 2**0.5))
    assert all(math.isnan(each.log_evidence) for each in result.evidences)
    with pytest.raises(ModelError, match="'level' has an improper prior"):
        bfb.evidence(spec["free"])


def test_closed_forms_load_no_heavy_library():
    script = (
        "import sys; import bfbridge as bfb; from bfbridge.spec import library, load\n"
        "[(h.exact(), h.p_value()) for path in library().values() for h in load(path).values()]\n"
        f"bfb.compare(bfb.Spec(*{SHARED_FLAT!r}))\n"
        "print(*{'pymc', 'pytensor', 'numpyro', 'jax', 'pandas', 'scipy.stats'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"
