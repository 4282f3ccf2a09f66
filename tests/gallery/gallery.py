"""Everyday models, each written for both backends as an analyst would write it.

Each function returns (fill a PyMC model, the NumPyro model, a function for the true log evidence or None).
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from scipy import interpolate, special, stats
from scipy.stats import halfnorm, multivariate_normal, norm

from benchmarks.problem import around_mode, normal_nodes, on_grid, scaled_normal

GALLERY = {}


def entry(function):
    GALLERY[function.__name__] = lambda: function(np.random.default_rng(sum(function.__name__.encode())))
    return function


def log_half_normal(t, scale=1.0):
    return halfnorm.logpdf(np.exp(t), 0, scale) + t


@entry
def robust_regression(rng):
    x = rng.normal(size=60)
    y = 1 + 0.5 * x + 0.4 * rng.standard_t(3, 60)

    def pymc():
        b = pm.Normal("b", 0, 5, shape=2)
        pm.StudentT("y", nu=pm.Gamma("nu", 2, 0.1), mu=b[0] + b[1] * x, sigma=pm.HalfNormal("sigma", 1), observed=y)

    def model():
        b = sample("b", dist.Normal(0, 5).expand([2]))
        sample(
            "y",
            dist.StudentT(sample("nu", dist.Gamma(2, 0.1)), b[0] + b[1] * x, sample("sigma", dist.HalfNormal(1))),
            obs=y,
        )

    def log_f(p):
        fit = stats.t.logpdf(y, np.exp(p[:, :1]), p[:, 2:3] + p[:, 3:] * x, np.exp(p[:, 1:2])).sum(1)
        return (
            fit
            + stats.gamma.logpdf(np.exp(p[:, 0]), 2, scale=10)
            + p[:, 0]
            + log_half_normal(p[:, 1])
            + norm.logpdf(p[:, 2:], 0, 5).sum(1)
        )

    return pymc, model, lambda: around_mode(log_f, [1.5, -1, 1, 0.5], 15)


@entry
def ordinal_regression(rng):
    x = rng.normal(size=80)
    y = np.digitize(x + rng.logistic(size=80), [-1, 0.8])

    def pymc():
        cuts = pm.Normal("cuts", 0, 2, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
        pm.OrderedLogistic("y", pm.Normal("b", 0, 2) * x, cuts, observed=y)

    def model():
        cuts = sample("cuts", dist.Normal(0, 2).expand([2]))
        numpyro.factor("order", jnp.where(cuts[0] < cuts[1], 0.0, -jnp.inf))
        sample("y", dist.OrderedLogistic(sample("b", dist.Normal(0, 2)) * x, cuts), obs=y)

    def log_f(p):
        edges = np.pad(p[:, :2], ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
        chance = special.expit(edges[:, y + 1] - p[:, 2:] * x) - special.expit(edges[:, y] - p[:, 2:] * x)
        return np.log(np.maximum(chance, 1e-300)).sum(1) + norm.logpdf(p, 0, 2).sum(1) + np.log(2)

    model.bfbridge_potentials = {"order": "prior"}
    return pymc, model, lambda: around_mode(log_f, [-1, 1, 1], 13)


@entry
def zero_inflated_regression(rng):
    x = rng.normal(size=100)
    y = rng.poisson(np.exp(1 + 0.4 * x)) * (rng.random(100) < 0.7)

    def pymc():
        b = pm.Normal("b", 0, 2, shape=2)
        pm.ZeroInflatedPoisson("y", psi=pm.Beta("psi", 2, 2), mu=pt.exp(b[0] + b[1] * x), observed=y)

    def model():
        b = sample("b", dist.Normal(0, 2).expand([2]))
        sample("y", dist.ZeroInflatedPoisson(1 - sample("psi", dist.Beta(2, 2)), jnp.exp(b[0] + b[1] * x)), obs=y)

    def log_f(p):
        psi = special.expit(p[:, :1])
        fit = np.log((1 - psi) * (y == 0) + psi * stats.poisson.pmf(y, np.exp(p[:, 1:2] + p[:, 2:] * x))).sum(1)
        return fit + np.log(6 * (psi * (1 - psi)) ** 2)[:, 0] + norm.logpdf(p[:, 1:], 0, 2).sum(1)

    return pymc, model, lambda: around_mode(log_f, [1, 1, 0.4], 13)


@entry
def censored_survival(rng):
    treated = np.arange(70) % 2
    time = np.minimum(rng.weibull(1.5, 70) * np.exp(1 + 0.5 * treated), 4.0)

    def pymc():
        b = pm.Normal("b", 0, 2, shape=2)
        life = pm.Weibull.dist(pm.LogNormal("shape", 0, 1), pt.exp(b[0] + b[1] * treated))
        pm.Censored("time", life, lower=None, upper=4.0, observed=time)

    def model():
        b = sample("b", dist.Normal(0, 2).expand([2]))
        life = dist.Weibull(jnp.exp(b[0] + b[1] * treated), sample("shape", dist.LogNormal(0, 1)))
        sample("time", dist.RightCensoredDistribution(life, time == 4.0), obs=time)

    def log_f(p):
        life = stats.weibull_min(np.exp(p[:, :1]), scale=np.exp(p[:, 1:2] + p[:, 2:] * treated))
        return np.where(time == 4, life.logsf(time), life.logpdf(time)).sum(1) + norm.logpdf(p, 0, [1, 2, 2]).sum(1)

    return pymc, model, lambda: around_mode(log_f, [0.4, 1, 0.5], 13)


@entry
def spline_regression(rng):
    x = np.sort(rng.uniform(0, 1, 80))
    y = rng.normal(np.sin(6 * x), 0.3)
    basis = interpolate.BSpline.design_matrix(x, np.r_[[0] * 3, np.linspace(0, 1, 10), [1] * 3], 3).toarray()

    def pymc():
        w = pm.Normal("w", 0, pm.HalfNormal("tau", 1), shape=12)
        pm.Normal("y", pt.dot(basis, w), pm.HalfNormal("sigma", 1), observed=y)

    def model():
        w = sample("w", dist.Normal(0, sample("tau", dist.HalfNormal(1))).expand([12]))
        sample("y", dist.Normal(basis @ w, sample("sigma", dist.HalfNormal(1))), obs=y)

    def log_f(a, b):
        return scaled_normal(y, basis @ basis.T, np.exp(a), np.exp(b)) + log_half_normal(a) + log_half_normal(b)

    return pymc, model, lambda: on_grid(log_f, (-3, 2), (-2.2, 0))


@entry
def correlated_slopes(rng):
    days = np.arange(6.0) - 2.5
    y = rng.normal(rng.multivariate_normal([0, 0], [[1, 0.2], [0.2, 0.16]], 14) @ [np.ones(6), days], 0.5)

    def pymc():
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2.0, sd_dist=pm.HalfNormal.dist(1.0, shape=2))
        effects = pt.dot(pm.Normal("z", shape=(14, 2)), chol.T) + pm.Normal("mean", 0, 1, shape=2)
        pm.Normal("y", effects[:, :1] + effects[:, 1:] * days, pm.HalfNormal("sigma", 1), observed=y)

    def model():
        chol = sample("sd", dist.HalfNormal(1).expand([2]))[:, None] * sample("corr", dist.LKJCholesky(2, 2.0))
        mean = sample("mean", dist.Normal(0, 1).expand([2]))
        with plate("subject", 14):
            effects = sample("effects", dist.MultivariateNormal(mean, scale_tril=chol))
        sample("y", dist.Normal(effects[:, :1] + effects[:, 1:] * days, sample("sigma", dist.HalfNormal(1))), obs=y)

    def log_f(p):
        rho, rows = np.tanh(p[:, 2]), np.array([np.ones(6), days])
        between = np.exp(p[:, :2, None] + p[:, None, :2]) * (np.eye(2) + rho[:, None, None] * (1 - np.eye(2)))
        each = rows.T @ between @ rows + np.exp(2 * p[:, 3, None, None]) * np.eye(6)
        pooled, total, spread = each + 14 * rows.T @ rows, y.sum(0) / np.sqrt(14), (y - y.mean(0)).T @ (y - y.mean(0))
        quadratic = (np.linalg.inv(each) * spread).sum((1, 2)) + np.linalg.inv(pooled) @ total @ total
        fit = -(quadratic + 13 * np.linalg.slogdet(each)[1] + np.linalg.slogdet(pooled)[1] + 84 * np.log(2 * np.pi)) / 2
        return fit + np.log(0.75 * (1 - rho**2) ** 2) + log_half_normal(p[:, [0, 1, 3]]).sum(1)

    return pymc, model, lambda: around_mode(log_f, [0, -1, 0.4, -0.7], 15)


@entry
def horseshoe_regression(rng):
    x = rng.normal(size=(60, 8))
    y = rng.normal(x[:, :2] @ [1.5, -0.8])

    def pymc():
        b = pm.HalfCauchy("tau", 0.3) * pm.HalfCauchy("lam", 1, shape=8) * pm.Normal("z", shape=8)
        pm.Normal("y", pt.dot(x, b), pm.HalfNormal("sigma", 2), observed=y)

    def model():
        tau = sample("tau", dist.HalfCauchy(0.3))
        with plate("predictor", 8):
            b = tau * sample("lam", dist.HalfCauchy(1)) * sample("z", dist.Normal())
        sample("y", dist.Normal(x @ b, sample("sigma", dist.HalfNormal(2))), obs=y)

    return pymc, model, None


@entry
def gaussian_process(rng):
    x = np.sort(rng.uniform(0, 5, 25))
    y, squared = rng.normal(np.sin(2 * x), 0.2), np.subtract.outer(x, x) ** 2

    def pymc():
        kernel = pm.LogNormal("height", 0, 0.5) ** 2 * pm.gp.cov.ExpQuad(1, ls=pm.LogNormal("length", 0, 0.5))
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x[:, None], y, sigma=pm.LogNormal("noise", -1.5, 0.5))

    def model():
        height, length = sample("height", dist.LogNormal(0, 0.5)), sample("length", dist.LogNormal(0, 0.5))
        noise = sample("noise", dist.LogNormal(-1.5, 0.5)) ** 2 + 1e-6
        sample(
            "y",
            dist.MultivariateNormal(
                jnp.zeros(25), height**2 * jnp.exp(-squared / (2 * length**2)) + noise * jnp.eye(25)
            ),
            obs=y,
        )

    def log_f(p):
        fit = [
            multivariate_normal.logpdf(y, cov=h * np.exp(-squared / (2 * s)) + (n + 1e-6) * np.eye(25))
            for h, s, n in np.exp(2 * p)
        ]
        return fit + norm.logpdf(p, [0, 0, -1.5], 0.5).sum(1)

    return pymc, model, lambda: around_mode(log_f, [0, 0, -1.5], 23)


@entry
def autoregression(rng):
    y = np.zeros(90)
    for t in range(2, 90):
        y[t] = rng.normal(0.6 * y[t - 1] - 0.3 * y[t - 2])

    def pymc():
        rho = pm.Normal("rho", 0, 0.5, shape=2)
        pm.AR("y", rho, sigma=pm.HalfNormal("sigma", 2), init_dist=pm.Normal.dist(0, 1, shape=2), observed=y)

    def model():
        rho, sigma = sample("rho", dist.Normal(0, 0.5).expand([2])), sample("sigma", dist.HalfNormal(2))
        sample("start", dist.Normal(0, 1), obs=y[:2])

        def step(past, value):
            value = sample("y", dist.Normal(rho @ past, sigma), obs=value)
            return jnp.array([value, past[0]]), None

        scan(step, y[1::-1], y[2:])

    def log_f(t):
        lags = np.column_stack([y[1:-1], y[:-2]])
        return scaled_normal(y[2:], lags @ lags.T, 0.5, np.exp(t)) + log_half_normal(t, 2) + norm.logpdf(y[:2]).sum()

    return pymc, model, lambda: on_grid(log_f, (-1, 1))


@entry
def hidden_markov(rng):
    y = rng.normal(2.0 * (np.cumsum(rng.random(60) < 0.15) % 2), 0.7)

    def pymc():
        stay, gap = pm.Beta("stay", 4, 1), pm.Normal("gap", 2, 1)
        move = pt.log(stay * np.eye(2) + (1 - stay) * (1 - np.eye(2)))
        emit = pm.logp(pm.Normal.dist(gap * np.arange(2), 0.7), y[:, None])
        forward = pytensor.scan(
            lambda now, belief, move: pt.logsumexp(belief[:, None] + move, axis=0) + now,
            emit[1:],
            emit[0] + np.log(0.5),
            move,
        )[0]
        pm.Potential("y", pt.logsumexp(forward[-1]))
        pm.modelcontext(None).bfbridge_potentials = {"y": "likelihood"}

    def model():
        stay, gap = sample("stay", dist.Beta(4, 1)), sample("gap", dist.Normal(2, 1))

        def step(chance, value):
            state = sample("state", dist.Bernoulli(chance))
            sample("y", dist.Normal(gap * state, 0.7), obs=value)
            return jnp.where(state, stay, 1 - stay), None

        scan(step, 0.5, y)

    def log_f(logit, gap):
        stay, chance, total = special.expit(logit), 0.5, 0.0
        for value in y:
            on, off = chance * norm.pdf(value, gap, 0.7), (1 - chance) * norm.pdf(value, 0, 0.7)
            total, chance = total + np.log(on + off), (on * stay + off * (1 - stay)) / (on + off)
        return total + np.log(4 * stay**4 * (1 - stay)) + norm.logpdf(gap, 2)

    return pymc, model, lambda: on_grid(log_f, (-2, 7), (0.5, 3.5))


@entry
def item_response(rng):
    y = (rng.logistic(size=(50, 6)) < rng.normal(size=(50, 1)) * 1.2 - np.linspace(-1, 1, 6)).astype(int)

    def pymc():
        ability, difficulty = pm.Normal("ability", shape=(50, 1)), pm.Normal("difficulty", 0, 2, shape=6)
        pm.Bernoulli("y", logit_p=pm.LogNormal("slope", 0, 0.5, shape=6) * ability - difficulty, observed=y)

    def model():
        with plate("item", 6):
            slope, difficulty = sample("slope", dist.LogNormal(0, 0.5)), sample("difficulty", dist.Normal(0, 2))
        with plate("person", 50, dim=-2):
            sample("y", dist.Bernoulli(logits=slope * sample("ability", dist.Normal()) - difficulty), obs=y)

    return pymc, model, None


@entry
def ordered_mixture(rng):
    y = rng.normal(np.repeat([-2.0, 2.5], [35, 55]))

    def pymc():
        means = pm.Normal("means", 0, 5, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
        pm.NormalMixture("y", pm.Dirichlet("w", [2.0, 2.0]), means, pm.HalfNormal("sigma", 2), observed=y)

    def model():
        means, w = (
            jnp.sort(sample("means", dist.Normal(0, 5).expand([2]))),
            sample("w", dist.Dirichlet(jnp.full(2, 2.0))),
        )
        sample(
            "y",
            dist.MixtureSameFamily(dist.Categorical(w), dist.Normal(means, sample("sigma", dist.HalfNormal(2)))),
            obs=y,
        )

    def log_f(p):
        w, sigma = special.expit(p[:, 2:3]), np.exp(p[:, 3:])
        fit = np.log(w * norm.pdf(y, p[:, :1], sigma) + (1 - w) * norm.pdf(y, p[:, 1:2], sigma)).sum(1)
        return (
            fit
            + norm.logpdf(p[:, :2], 0, 5).sum(1)
            + np.log(12 * (w * (1 - w)) ** 2)[:, 0]
            + log_half_normal(p[:, 3], 2)
        )

    return pymc, model, lambda: around_mode(log_f, [-2, 2.5, -0.4, 0], 9)


@entry
def missing_predictor(rng):
    x = rng.normal(size=40)
    y, seen = rng.normal(0.8 * x, 0.5), np.arange(40) % 5 > 0
    x[~seen] = np.nan

    def pymc():
        filled = pm.Normal("x", 0, 1, observed=x)
        pm.Normal("y", pm.Normal("b", 0, 2) * filled, pm.HalfNormal("sigma", 1), observed=y)

    def model():
        b, sigma = sample("b", dist.Normal(0, 2)), sample("sigma", dist.HalfNormal(1))
        with plate("row", 40):
            sample("y", dist.Normal(b * sample("x", dist.Normal(), obs=x, obs_mask=seen), sigma), obs=y)

    def log_f(p):
        b, sigma = p[:, :1], np.exp(p[:, 1:])
        fit = norm.logpdf(y[seen], b * x[seen], sigma).sum(1) + norm.logpdf(y[~seen], 0, np.hypot(b, sigma)).sum(1)
        return fit + norm.logpdf(x[seen]).sum() + norm.logpdf(p[:, 0], 0, 2) + log_half_normal(p[:, 1])

    return pymc, model, lambda: around_mode(log_f, [0.8, -0.7], 21)


@entry
def negative_binomial_regression(rng):
    x, exposure = rng.normal(size=90), rng.uniform(1, 5, 90)
    y = rng.negative_binomial(3, 3 / (3 + exposure * np.exp(0.5 + 0.3 * x)))

    def pymc():
        b = pm.Normal("b", 0, 2, shape=2)
        pm.NegativeBinomial("y", mu=exposure * pt.exp(b[0] + b[1] * x), alpha=pm.LogNormal("alpha", 1, 1), observed=y)

    def model():
        b = sample("b", dist.Normal(0, 2).expand([2]))
        sample(
            "y",
            dist.NegativeBinomial2(exposure * jnp.exp(b[0] + b[1] * x), sample("alpha", dist.LogNormal(1, 1))),
            obs=y,
        )

    def log_f(p):
        alpha, mean = np.exp(p[:, :1]), exposure * np.exp(p[:, 1:2] + p[:, 2:] * x)
        return stats.nbinom.logpmf(y, alpha, alpha / (alpha + mean)).sum(1) + norm.logpdf(p, [1, 0, 0], [1, 2, 2]).sum(
            1
        )

    return pymc, model, lambda: around_mode(log_f, [1, 0.5, 0.3], 13)


@entry
def softmax_regression(rng):
    x = rng.normal(size=90)
    y = (np.outer(x, [0, 1, -1]) + rng.gumbel(size=(90, 3))).argmax(1)

    def pymc():
        b = pm.Normal("b", 0, 2, shape=(2, 2))
        eta = pt.concatenate([np.zeros((90, 1)), b[0] + b[1] * x[:, None]], axis=1)
        pm.Categorical("y", pm.math.softmax(eta, axis=1), observed=y)

    def model():
        b = sample("b", dist.Normal(0, 2).expand([2, 2]).to_event(2))
        sample("y", dist.Categorical(jax.nn.softmax(jnp.pad(b[0] + b[1] * x[:, None], ((0, 0), (1, 0))))), obs=y)

    def log_f(p):
        eta = np.pad(p[:, None, :2] + p[:, None, 2:] * x[:, None], ((0, 0), (0, 0), (1, 0)))
        return special.log_softmax(eta, axis=2)[:, np.arange(90), y].sum(1) + norm.logpdf(p, 0, 2).sum(1)

    return pymc, model, lambda: around_mode(log_f, np.zeros(4), 9)


@entry
def hierarchical_logistic(rng):
    trials = rng.integers(5, 30, 25)
    hits = rng.binomial(trials, special.expit(rng.normal(-0.5, 0.7, 25)))

    def pymc():
        eta = pm.Normal("mu", 0, 1.5) + pm.Exponential("tau", 1) * pm.Normal("z", shape=25)
        pm.Binomial("hits", trials, pm.math.invlogit(eta), observed=hits)

    def model():
        mu, tau = sample("mu", dist.Normal(0, 1.5)), sample("tau", dist.Exponential(1))
        with plate("tank", 25):
            sample("hits", dist.Binomial(trials, logits=sample("eta", dist.Normal(mu, tau))), obs=hits)

    def log_f(mu, t):
        nodes, log_weights = normal_nodes(80)
        chance = special.expit(mu[..., None] + np.exp(t)[..., None] * nodes)
        fit = sum(
            special.logsumexp(stats.binom.logpmf(k, n, chance) + log_weights, axis=-1)
            for k, n in zip(hits, trials, strict=True)
        )
        return fit + norm.logpdf(mu, 0, 1.5) + t - np.exp(t)

    return pymc, model, lambda: on_grid(log_f, (-2, 1), (-7, 1), points=81)


@entry
def crossed_effects(rng):
    row, column = np.indices((12, 8)).reshape(2, -1)
    y = rng.normal(rng.normal(0, 0.8, 12)[row] + rng.normal(0, 0.15, 8)[column], 0.6)

    def pymc():
        a = pm.Normal("a", 0, pm.HalfNormal("row_sd", 1), shape=12)
        b = pm.Normal("b", 0, pm.HalfNormal("column_sd", 1), shape=8)
        pm.Normal("y", pm.Normal("mu", 0, 2) + a[row] + b[column], pm.HalfNormal("sigma", 1), observed=y)

    def model():
        a = sample("row_sd", dist.HalfNormal(1)) * sample("a", dist.Normal().expand([12]))
        b = sample("column_sd", dist.HalfNormal(1)) * sample("b", dist.Normal().expand([8]))
        sample(
            "y",
            dist.Normal(sample("mu", dist.Normal(0, 2)) + a[row] + b[column], sample("sigma", dist.HalfNormal(1))),
            obs=y,
        )

    def log_f(r, c, s):
        table = y.reshape(12, 8)
        squares = [96 * y.mean() ** 2, 96 * table.mean(1).var(), 96 * table.mean(0).var()]
        noise, rows, columns = np.exp(2 * s), 8 * np.exp(2 * r), 12 * np.exp(2 * c)
        strata = zip(
            [*squares, y @ y - sum(squares)],
            [1, 11, 7, 77],
            [noise + rows + columns + 384, noise + rows, noise + columns, noise],
            strict=True,
        )
        fit = -sum(square / variance + count * np.log(2 * np.pi * variance) for square, count, variance in strata) / 2
        return fit + log_half_normal(r) + log_half_normal(c) + log_half_normal(s)

    return pymc, model, lambda: on_grid(log_f, (-2.5, 1.8), (-14, 1.5), (-1.1, 0.2), points=91)


@entry
def dose_response(rng):
    dose = np.repeat([0, 1, 3, 10, 30, 100.0], 5)
    y = rng.normal(2 * dose / (8 + dose), 0.3)

    def pymc():
        pm.Normal(
            "y",
            pm.Normal("top", 0, 3) * dose / (pm.LogNormal("half", 2, 1.5) + dose),
            pm.HalfNormal("sigma", 1),
            observed=y,
        )

    def model():
        mean = sample("top", dist.Normal(0, 3)) * dose / (sample("half", dist.LogNormal(2, 1.5)) + dose)
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(1))), obs=y)

    def log_f(p):
        fit = norm.logpdf(y, p[:, :1] * dose / (np.exp(p[:, 1:2]) + dose), np.exp(p[:, 2:])).sum(1)
        return fit + norm.logpdf(p[:, :2], [0, 2], [3, 1.5]).sum(1) + log_half_normal(p[:, 2])

    return pymc, model, lambda: around_mode(log_f, [2, 2, -1], 21)


@entry
def one_factor(rng):
    y = rng.normal(np.outer(rng.normal(size=40), [1.0, 0.7, -0.8]), 0.5)

    def pymc():
        loading = pm.Normal("loading", 0, 1, shape=3)
        pm.Normal("y", pm.Normal("score", shape=(40, 1)) * loading, pm.HalfNormal("sigma", 1), observed=y)

    def model():
        loading, sigma = sample("loading", dist.Normal(0, 1).expand([3])), sample("sigma", dist.HalfNormal(1))
        sample("y", dist.LowRankMultivariateNormal(jnp.zeros(3), loading[:, None], jnp.full(3, sigma**2)), obs=y)

    def log_f(p):
        fit = [
            multivariate_normal.logpdf(y, cov=np.outer(row[:3], row[:3]) + np.exp(2 * row[3]) * np.eye(3)).sum()
            for row in p
        ]
        return fit + norm.logpdf(p[:, :3]).sum(1) + log_half_normal(p[:, 3])

    return pymc, model, lambda: around_mode(log_f, [1, 0.7, -0.8, -0.7], 9) + np.log(2)  # The sign is free.


@entry
def mining_disasters(rng):
    y, year = rng.poisson(np.repeat([3.0, 1.0], [22, 38])), np.arange(60)

    def pymc():
        rate = pt.switch(
            pm.DiscreteUniform("switch", 0, 59) >= year, pm.Exponential("early", 1), pm.Exponential("late", 1)
        )
        pm.Poisson("y", rate, observed=y)

    def model():
        rate = jnp.where(
            sample("switch", dist.DiscreteUniform(0, 59)) >= year,
            sample("early", dist.Exponential(1)),
            sample("late", dist.Exponential(1)),
        )
        sample("y", dist.Poisson(rate), obs=y)

    def truth():
        each = [
            sum(
                special.gammaln(1 + part.sum()) - (1 + part.sum()) * np.log(1 + len(part))
                for part in np.split(y, [s + 1])
            )
            for s in year
        ]
        return special.logsumexp(each, b=1 / 60) - special.gammaln(y + 1).sum()

    return pymc, model, truth
