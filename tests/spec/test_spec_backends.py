import inspect
import math

import jax
import numpy as np
import numpyro
import pymc as pm
import pytensor
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.infer.util import log_density
from pytensor.compile.mode import Mode
from scipy import integrate, special, stats

from bfbridge.spec import Spec, library, load
from bfbridge.spec.distributions import FAMILIES

UNCOMPILED = Mode(linker="py", optimizer=None)

# Written apart from the table: the arguments in a spec, and the same distribution in SciPy.
# a and b are positive, m is real and u lies between 0 and 1.
CASES = {
    "Uniform": ("m, m + a", lambda a, b, m, u: stats.uniform(m, a)),
    "Beta": ("a, b", lambda a, b, m, u: stats.beta(a, b)),
    "Gamma": ("a, b", lambda a, b, m, u: stats.gamma(a, scale=1 / b)),
    "InverseGamma": ("a, b", lambda a, b, m, u: stats.invgamma(a, scale=b)),
    "Exponential": ("a", lambda a, b, m, u: stats.expon(scale=1 / a)),
    "Normal": ("m, a", lambda a, b, m, u: stats.norm(m, a)),
    "HalfNormal": ("a", lambda a, b, m, u: stats.halfnorm(scale=a)),
    "LogNormal": ("m, a", lambda a, b, m, u: stats.lognorm(a, scale=math.exp(m))),
    "StudentT": ("a, m, b", lambda a, b, m, u: stats.t(a, m, b)),
    "Cauchy": ("m, a", lambda a, b, m, u: stats.cauchy(m, a)),
    "HalfCauchy": ("a", lambda a, b, m, u: stats.halfcauchy(scale=a)),
    "Dirichlet": ("[a, b, 2]", lambda a, b, m, u: stats.dirichlet([a, b, 2])),
    "Bernoulli": ("u", lambda a, b, m, u: stats.bernoulli(u)),
    "Binomial": ("9, u", lambda a, b, m, u: stats.binom(9, u)),
    "BetaBinomial": ("a, b, 9", lambda a, b, m, u: stats.betabinom(9, a, b)),
    "Poisson": ("a", lambda a, b, m, u: stats.poisson(a)),
    "NegativeBinomial": ("a, b", lambda a, b, m, u: stats.nbinom(b, b / (a + b))),
    "Categorical": ("[1 - u, u]", lambda a, b, m, u: stats.bernoulli(u)),
    "Multinomial": ("9, [u / 2, u / 2, 1 - u]", lambda a, b, m, u: stats.multinomial(9, [u / 2, u / 2, 1 - u])),
}
SETTINGS = {"a": 2.5, "b": 1.5, "m": 0.3, "u": 0.3}
TRUNCATABLE = [name for name, family in FAMILIES.items() if family.tails]


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def pymc_log_joint(model):
    """The log density as a function of the parameters on their own scale."""
    for variable in model.free_RVs:
        model.set_initval(variable, None)
    plain = pm.model.transform.conditioning.remove_value_transforms(model)
    function = pytensor.function(plain.value_vars, plain.logp(), mode=UNCOMPILED, on_unused_input="ignore")
    return lambda point: float(function(*(np.asarray(point[v.name], v.dtype) for v in plain.value_vars)))


def log_joints(hypothesis, point):
    by_numpyro = log_density(hypothesis.to_numpyro(), (), {}, point)[0]
    return [pymc_log_joint(hypothesis.to_pymc())(point), float(by_numpyro)]


def test_every_proper_family_has_a_case():
    assert CASES.keys() == {name for name, family in FAMILIES.items() if not family.improper}


@pytest.mark.parametrize("name", CASES)
@settings(derandomize=True, max_examples=4, deadline=None, database=None)
@given(a=st.floats(0.6, 8), b=st.floats(0.6, 8), m=st.floats(-3, 3), u=st.floats(0.05, 0.95), seed=st.integers(0, 99))
def test_scipy_and_both_backends_agree(name, a, b, m, u, seed):
    arguments, reference = CASES[name][0], CASES[name][1](a, b, m, u)
    y = reference.rvs(size=3, random_state=seed)
    truth = sum((reference.logpmf if FAMILIES[name].discrete else reference.logpdf)(row) for row in y)
    data = {"y": y, "a": a, "b": b, "m": m, "u": u}
    hypothesis = Spec(data, {"y": f"{name}({arguments})"}, {"only": {}})["only"]
    assert [hypothesis.exact().log_evidence, *log_joints(hypothesis, {})] == pytest.approx([truth] * 3, abs=2e-6)


@pytest.mark.parametrize("name", CASES)
def test_simulated_data_follow_each_family(name):
    arguments, reference = CASES[name][0], CASES[name][1](**SETTINGS)
    y = reference.rvs(size=3000, random_state=0)
    spec = Spec({"y": y, **SETTINGS}, {"y": f"{name}({arguments})"}, {"only": {}})
    simulated = spec.with_values(**spec["only"].simulate(1))["only"].observed()["y"]
    assert not np.array_equal(simulated, y)
    assert np.min(stats.ks_2samp(simulated, y, method="asymp").pvalue) > 1e-3


@pytest.mark.parametrize("name", TRUNCATABLE)
@pytest.mark.parametrize("bounds", [{"lower": 0.4}, {"upper": 0.8}, {"lower": -1.0, "upper": 0.8}], ids=str)
def test_truncated_priors_are_normalised(name, bounds):
    reference = CASES[name][1](**SETTINGS)
    prior = f"{name}({CASES[name][0]}, {', '.join(f'{end}={value}' for end, value in bounds.items())})"
    hypothesis = Spec({"y": 0.0, **SETTINGS}, {"y": "Normal(x, 1)"}, {"only": {"x": prior}})["only"]
    mass = reference.cdf(bounds.get("upper", np.inf)) - reference.cdf(bounds.get("lower", -np.inf))
    log_prior = reference.logpdf(0.6) - math.log(mass)
    assert hypothesis.split_at({"x": 0.6}, log_evidence=0).log_prior == pytest.approx(log_prior, abs=1e-9)
    assert log_joints(hypothesis, {"x": 0.6}) == pytest.approx([log_prior + stats.norm.logpdf(0.6)] * 2, abs=1e-6)


@pytest.mark.parametrize(
    ("prior", "reference", "lower", "upper"),
    [("Beta(2, 5, lower=0.5)", stats.beta(2, 5), 0.5, 1), ("Cauchy(0, 2, upper=-1)", stats.cauchy(0, 2), -np.inf, -1)],
)
def test_truncated_draws(prior, reference, lower, upper):
    spec = Spec(
        {"y": np.zeros(2000), "g": np.arange(2000)}, {"y": "Normal(x, 1e-9)"}, {"h": {"x": prior[:-1] + ", by=g)"}}
    )
    by_numpyro = numpyro.handlers.trace(numpyro.handlers.seed(spec["h"].to_numpyro(), 0)).get_trace()["x"]["value"]
    for draws in (spec["h"].simulate(0)["y"], np.asarray(by_numpyro)):
        shares = (reference.cdf(draws) - reference.cdf(lower)) / (reference.cdf(upper) - reference.cdf(lower))
        assert stats.kstest(shares, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("prior", ["StudentT(3, 0, s, lower=0)", "Normal(s, 1, lower=0)", "Gamma(2, s, upper=3)"])
def test_truncated_hierarchies_have_gradients_in_jax(prior):
    spec = Spec({"y": 1.0, "w": 2.0}, {"y": "Normal(x, 1)"}, {"h": {"s": "HalfNormal(w)", "x": prior}})
    model = spec["h"].to_numpyro()

    def log_joint(s, w):
        return log_density(model, (), {"w": w}, {"s": s, "x": 0.7})[0]

    slope = float(log_joint(1.3 + 1e-5, 3.0) - log_joint(1.3 - 1e-5, 3.0)) / 2e-5
    assert float(jax.jit(jax.grad(log_joint))(1.3, 3.0)) == pytest.approx(slope, abs=1e-6)


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("Gamma(mu=3, sigma=2)", stats.gamma(9 / 4, scale=4 / 3)),
        ("Beta(mu=0.25, nu=8)", stats.beta(2, 6)),
        ("Normal(tau=2 + 2)", stats.norm(0, 0.5)),
        ("Exponential(scale=3)", stats.expon(scale=3)),
        ("NegativeBinomial(n=3, p=0.2)", stats.nbinom(3, 0.2)),
        ("Binomial(4, logit_p=1)", stats.binom(4, special.expit(1))),
    ],
)
def test_other_parametrisations(text, reference):
    y = reference.median()
    truth = reference.logpmf(y) if hasattr(reference, "pmf") else reference.logpdf(y)
    assert Spec({"y": y}, {"y": text}, {"h": {}})["h"].exact().log_evidence == pytest.approx(truth, abs=1e-10)


def test_groups_ties_constraints_and_constants():
    data = {"k": [3, 8, 5, 1], "n": 10, "g": ["B", "C", "A", "B"], "a": 2}
    priors = {"p": "Beta(a, 3, by=g, tie=['A', 'B'])", "odds": "p / (1 - p)", "constraint": "p['A'] > 2 * p['C']"}
    hypothesis = Spec(data, {"k": "Binomial(n, p)"}, {"h": priors})["h"]
    model, function = hypothesis.to_pymc(), hypothesis.to_numpyro()

    def truth(a):
        return stats.beta.logpdf([0.7, 0.2], a, 3).sum() + stats.binom.logpmf(data["k"], 10, [0.7, 0.2, 0.7, 0.7]).sum()

    inside = {"p_free": np.array([0.7, 0.2])}
    assert log_joints(hypothesis, inside) == pytest.approx([truth(2)] * 2, abs=1e-9)
    assert log_joints(hypothesis, {"p_free": np.array([0.3, 0.2])}) == [-np.inf] * 2
    assert model.bfbridge_potentials == function.bfbridge_potentials == {"constraint": "prior"}
    assert list(model.coords["g"]) == function.coords["g"] == ["A", "B", "C"]
    assert list(model.named_vars_to_dims["odds"]) == function.dims["odds"] == ["g"]
    start = model.rvs_to_initial_values[model["p_free"]]
    assert start[0] > 2 * start[1]

    assert {k: p.default for k, p in inspect.signature(function).parameters.items()} == {"a": 2.0}
    assert log_density(function, (), {"a": 5.0}, inside)[0] == pytest.approx(truth(5), abs=1e-9)


def test_constants_are_pymc_data():
    model = load(library()["helping"])["alternative"].to_pymc()
    pm.set_data({"concentration": 4.0}, model=model)
    found = pytensor.function([], pm.logp(model["p"], np.float64(0.3)), mode=UNCOMPILED)()
    assert found == pytest.approx(stats.beta.logpdf(0.3, 4, 4), abs=1e-10)


def test_rows_are_not_confused_with_list_entries_of_equal_count():
    data = {"y": [0, 1], "x": [1.0, -2.0]}
    hypothesis = Spec(data, {"y": "Categorical(softmax([0, b] * x))"}, {"h": {"b": "Normal(0, 1)"}})["h"]
    truth = stats.norm.logpdf(0.5) + stats.bernoulli.logpmf([0, 1], special.expit([0.5, -1])).sum()
    assert log_joints(hypothesis, {"b": 0.5}) == pytest.approx([truth] * 2, abs=1e-9)


@pytest.mark.parametrize("likelihood", ["Bernoulli(p)", "Binomial(3, p)", "Categorical([1 - p, p])", "Poisson(p)"])
def test_impossible_data_has_no_likelihood_in_either_backend(likelihood):
    spec = Spec({"y": [0, 1]}, {"y": likelihood}, {"never": {"p": "Delta(0)"}})
    assert log_joints(spec["never"], {}) == [-np.inf] * 2


@pytest.mark.parametrize("name", ["Exponential", "HalfNormal", "HalfCauchy"])
def test_an_observed_zero_is_possible(name):
    hypothesis = Spec({"y": 0.0, **SETTINGS}, {"y": f"{name}(a)"}, {"only": {}})["only"]
    truth = CASES[name][1](**SETTINGS).logpdf(0)
    assert [hypothesis.exact().log_evidence, *log_joints(hypothesis, {})] == pytest.approx([truth] * 3, abs=1e-7)


@pytest.mark.parametrize("name", library())
def test_library_specs_agree_across_backends(name):
    for hypothesis in load(library()[name]).values():
        model = numpyro.handlers.substitute(
            numpyro.handlers.seed(hypothesis.to_numpyro(), 0), substitute_fn=numpyro.infer.init_to_uniform
        )
        for _ in range(30):  # until any constraint holds
            sites = numpyro.handlers.trace(model).get_trace()
            point = {k: np.asarray(site["value"]) for k, site in sites.items() if site.get("is_observed") is False}
            if np.isfinite(log_density(hypothesis.to_numpyro(), (), {}, point)[0]):
                break
        split = hypothesis.split_at(point, log_evidence=0)
        log_joint = split.log_likelihood + split.log_prior
        log_joint += hypothesis.exact().log_constraint_mass if hypothesis.exact() else 0
        assert log_joints(hypothesis, point) == pytest.approx([log_joint] * 2, abs=1e-8)


def log_evidence_on_a_grid(hypothesis, **grids):
    """The trapezoid rule over the NumPyro model's own density."""
    point = dict(zip(grids, (axis.ravel() for axis in np.meshgrid(*grids.values(), indexing="ij")), strict=True))
    model = hypothesis.to_numpyro()
    # Not jitted: on large batches, JAX 0.10.2's CPU compiler (its YNNPACK fusion) gets these sums wrong.
    heights = jax.vmap(lambda values: log_density(model, (), {}, values)[0])(point)
    volume = np.exp(np.reshape(heights, [len(grid) for grid in grids.values()]))
    for grid in reversed(grids.values()):
        volume = integrate.simpson(volume, x=grid)
    return math.log(volume)


def jzs_log_bf(t, size, df, scale):
    """The Bayes factor from the t statistic alone, as an integral over g (Rouder and others, 2009)."""

    def integrand(g):
        ratio = (1 + t**2 / ((1 + size * g) * df)) / (1 + t**2 / df)
        return (1 + size * g) ** -0.5 * ratio ** (-(df + 1) / 2) * stats.invgamma.pdf(g, 0.5, scale=scale**2 / 2)

    return math.log(integrate.quad(integrand, 0, np.inf)[0])


@pytest.mark.parametrize(
    "name", ["t_test_paired", "t_test_one_sided", "t_test_one_sample", "t_test_two_sample", "regression"]
)
def test_default_tests_give_the_published_bayes_factors(name):
    spec = load(library()[name])
    (y,), scale = spec["null"].observed().values(), spec.constants["scale"]
    grids = {"sigma": np.geomspace(0.25, 15, 81)}
    if name == "t_test_paired":
        truth = math.log(17.2589)
    elif name == "t_test_one_sided":
        t = stats.ttest_1samp(y, 0).statistic
        above = integrate.quad(lambda d: stats.nct.pdf(t, 9, d * 10**0.5) * stats.halfcauchy.pdf(d, scale=scale), 0, 6)
        truth = math.log(above[0] / stats.t.pdf(t, 9))
    elif name == "t_test_one_sample":
        truth = jzs_log_bf(stats.ttest_1samp(y, 0).statistic, 10, 9, scale)
    elif name == "t_test_two_sample":
        truth, grids["mu"] = jzs_log_bf(stats.ttest_ind(y[:10], y[10:]).statistic, 5, 18, scale), np.linspace(-3, 6, 81)
    else:
        fit = stats.linregress(np.arange(12), y)
        truth, grids["intercept"] = jzs_log_bf(fit.slope / fit.stderr, 12, 10, scale), np.linspace(1, 8, 121)
    delta = np.linspace(0 if name == "t_test_one_sided" else -3, 5, 121)
    found = log_evidence_on_a_grid(spec["alternative"], delta=delta, **grids) - log_evidence_on_a_grid(
        spec["null"], **grids
    )
    assert found == pytest.approx(truth, abs=5e-4)
