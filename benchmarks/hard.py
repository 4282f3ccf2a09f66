"""Posteriors that are known to defeat evidence estimators."""

import numpy as np
from scipy import special
from scipy.stats import (
    betabinom,
    cauchy,
    dirichlet_multinomial,
    halfcauchy,
    halfnorm,
    multivariate_normal,
    nbinom,
    norm,
    poisson,
)

from benchmarks.problem import around_mode, normal_nodes, on_grid, problem, scaled_normal


@problem
def deep_funnel(groups=40, spread=0.2):
    """A centred hierarchy whose groups barely differ."""
    rng = np.random.default_rng(11)
    se = rng.uniform(0.5, 2, groups)
    y = rng.normal(1, np.hypot(spread, se))

    def model(v, math):
        v(
            "y",
            "Normal",
            v("theta", "Normal", v("mu", "Normal", 0, 5), v("tau", "HalfCauchy", 2), shape=groups),
            se,
            obs=y,
        )

    def log_f(t):
        variance = se**2 + np.exp(2 * t)[:, None]
        precision, pull = (1 / variance).sum(1) + 1 / 25, (y / variance).sum(1)
        given_tau = norm.logpdf(y, 0, np.sqrt(variance)).sum(1) + (pull**2 / precision - np.log(25 * precision)) / 2
        return given_tau + halfcauchy.logpdf(np.exp(t), 0, 2) + t

    return model, lambda: on_grid(log_f, (-22, 5), points=3001)


@problem
def groups3000():
    return deep_funnel(3000, 1.0)


@problem
def local_level():
    """A centred random walk of 150 states, with unknown step and noise."""
    rng = np.random.default_rng(12)
    y = rng.normal(np.cumsum(rng.normal(0, 0.2, 150)), 0.8)
    steps = np.arange(1, 151)

    def model(v, math):
        v("y", "Normal", v("level", "Walk", v("step", "HalfNormal", 1), shape=150), v("noise", "HalfNormal", 1), obs=y)

    def log_f(a, b):
        prior = halfnorm.logpdf(np.exp(a)) + halfnorm.logpdf(np.exp(b)) + a + b
        return prior + scaled_normal(y, np.minimum.outer(steps, steps), np.exp(a), np.exp(b))

    return model, lambda: on_grid(log_f, (-7, 1), (-1.5, 0.7))


@problem
def volatility():
    """Stochastic volatility over 100 days. The truth filters the states on a grid."""
    rng = np.random.default_rng(13)
    y = rng.normal(0, np.exp(np.cumsum(rng.normal(0, 0.15, 100))))

    def model(v, math):
        v("y", "Normal", 0, math.exp(v("h", "Walk", v("step", "LogNormal", -2, 0.5), shape=100)), obs=y)

    def given(step):
        h = np.linspace(-6, 6, 1201)
        move = norm.pdf(h[:, None], h, step) * 0.01
        belief, total = norm.pdf(h, 0, step) * 0.01, 0.0
        for value in y:
            belief = belief * norm.pdf(value, 0, np.exp(h))
            total, belief = total + np.log(belief.sum()), move @ belief / belief.sum()
        return total

    return model, lambda: on_grid(
        lambda t: np.array([given(s) for s in np.exp(t)]) + norm.logpdf(t, -2, 0.5), (-4.2, -0.2), points=33
    )


@problem
def counts400():
    """400 centred log rates, each with one small count."""
    rng = np.random.default_rng(14)
    y = rng.poisson(np.exp(rng.normal(0.7, 0.7, 400)))

    def model(v, math):
        v(
            "y",
            "Poisson",
            math.exp(v("eta", "Normal", v("mu", "Normal", 0, 2), v("tau", "HalfNormal", 1), shape=400)),
            obs=y,
        )

    def log_f(x):
        nodes, log_weights = normal_nodes(150)
        values, counts = np.unique(y, return_counts=True)
        rates = np.exp(x[:, :1] + np.exp(x[:, 1:]) * nodes)[:, None]
        each = special.logsumexp(poisson.logpmf(values[:, None], rates) + log_weights, axis=2)
        return each @ counts + norm.logpdf(x[:, 0], 0, 2) + halfnorm.logpdf(np.exp(x[:, 1])) + x[:, 1]

    return model, lambda: around_mode(log_f, [0.7, -0.3], 15)


@problem
def unequal_modes():
    """Two modes in five dimensions, one a five-thousandth of the other's volume."""
    y = np.full(5, 3.0)

    def model(v, math):
        x = v("x", "Normal", 0, 4, shape=5)
        side = math.where(x.sum() > 0, 1.0, -1.0)
        v("y", "Normal", side * x, 0.55 + 0.38 * side, obs=y)

    def truth():
        return np.logaddexp(*(norm.logpdf(y, 0, np.hypot(4, sd)).sum() for sd in (0.93, 0.17)))

    return model, truth


@problem
def relabelled():
    """Four exchangeable components: 24 modes."""
    means = np.array([-7.0, -2.0, 2.5, 8.0])
    y = np.random.default_rng(15).normal(np.repeat(means, 20))

    def model(v, math):
        v("y", "Mixture", np.full(4, 0.25), v("mu", "Normal", 0, 8, shape=4), 1.0, obs=y)

    def log_f(mu):
        return special.logsumexp(norm.logpdf(y[:, None], mu[:, None]), axis=2, b=0.25).sum(1) + norm.logpdf(
            mu, 0, 8
        ).sum(1)

    return model, lambda: around_mode(log_f, means, 7) + np.log(24)


@problem
def heavy_tails():
    """Cauchy priors and errors in twelve dimensions. Some margins have two peaks, and two variables have no mean."""
    y = np.array([0.3, -1.0, 2.0, 0.0, 5.0, -8.0, 0.7, 1.5, -0.2, 12.0])

    def model(v, math):
        v("y", "Cauchy", v("x", "Cauchy", 0, 1, shape=10), 1.0, obs=y)
        v("k", "Bernoulli", 0.5 + 0.2 * math.tanh(v("unknown", "Cauchy", 0, 1, shape=2)), obs=np.array([1, 0]))

    return model, lambda: cauchy.logpdf(y, 0, 2).sum() + 2 * np.log(0.5)


@problem
def bananas():
    """Three thin parabolic ridges."""
    y = np.array([-0.5, 0.0, 1.0])

    def model(v, math):
        v("y", "Normal", v("b", "Normal", 0, 3, shape=3) - v("a", "Normal", 0, 1.5, shape=3) ** 2, 0.1, obs=y)

    def truth():
        return sum(
            on_grid(
                lambda a, value=value: norm.logpdf(a, 0, 1.5) + norm.logpdf(value, -a * a, np.hypot(3, 0.1)), (-8, 8)
            )
            for value in y
        )

    return model, truth


@problem
def hyperbola():
    """Only a product is identified: two curved branches."""

    def model(v, math):
        v("y", "Normal", v("a", "Normal", 0, 2) * v("b", "Normal", 0, 2), 0.03, obs=1.0)

    return model, lambda: on_grid(
        lambda a: norm.logpdf(a, 0, 2) + norm.logpdf(1, 0, np.hypot(2 * a, 0.03)), (-14, 14), points=20001
    )


@problem
def needle():
    """A likelihood a hundred million times narrower than the prior, in eight dimensions."""
    y = np.random.default_rng(16).normal(0, 300, 8)

    def model(v, math):
        v("y", "Normal", v("x", "Normal", 0, 1e5, shape=8), 1e-3, obs=y)

    return model, lambda: norm.logpdf(y, 0, 1e5).sum()


@problem
def far_tail():
    """Data 40 prior standard deviations out."""
    x = np.random.default_rng(17).normal(size=(30, 5))
    y = x @ np.full(5, 40.0)

    def model(v, math):
        v("y", "Normal", math.dot(x, v("b", "Normal", 0, 1, shape=5)), 0.5, obs=y)

    return model, lambda: multivariate_normal.logpdf(y, cov=x @ x.T + 0.25 * np.eye(30))


@problem
def horseshoe():
    """Twelve means, three of them large, each with a funnel of its own."""
    y = np.array([6.0, -4.5, 3.0, 0.4, -0.8, 0.1, 1.2, -0.3, 0.6, -1.5, 0.0, 0.9])

    def model(v, math):
        scale = v("tau", "HalfCauchy", 0.5) * v("lam", "HalfCauchy", 1, shape=12)
        v("y", "Normal", scale * v("z", "Normal", 0, 1, shape=12), 1.0, obs=y)

    def log_f(t):
        u = np.linspace(-25, 25, 1001)
        each = norm.logpdf(y[:, None, None], 0, np.hypot(np.exp(t[:, None] + u), 1)) + halfcauchy.logpdf(np.exp(u)) + u
        return (special.logsumexp(each, axis=2) + np.log(0.05)).sum(0) + halfcauchy.logpdf(np.exp(t), 0, 0.5) + t

    return model, lambda: on_grid(log_f, (-12, 6))


@problem
def wide_ridge():
    """Ridge regression with more coefficients than rows, and an unknown penalty and noise."""
    rng = np.random.default_rng(19)
    x = rng.normal(size=(40, 80))
    y = rng.normal(x @ rng.normal(0, 0.2, 80), 1.0)

    def model(v, math):
        b = v("b", "Normal", 0, v("tau", "HalfNormal", 1), shape=80)
        v("y", "Normal", math.dot(x, b), v("noise", "LogNormal", 0, 0.5), obs=y)

    def log_f(a, b):
        return halfnorm.logpdf(np.exp(a)) + a + norm.logpdf(b, 0, 0.5) + scaled_normal(y, x @ x.T, np.exp(a), np.exp(b))

    return model, lambda: on_grid(log_f, (-20, 1), (-3, 2), points=401)


@problem
def gamma_rates():
    """200 gamma rates, a third of them with no event: their logs are skewed against a wall."""
    rng = np.random.default_rng(20)
    exposure = rng.uniform(0.5, 3, 200)
    y = rng.poisson(rng.gamma(1.0, 1.0, 200) * exposure)

    def model(v, math):
        shape, rate = v("shape", "LogNormal", 0, 1), v("rate", "LogNormal", 0, 1)
        v("y", "Poisson", v("lam", "Gamma", shape, rate, shape=200) * exposure, obs=y)

    def log_f(x):
        shape, rate = np.exp(x.T)[..., None]
        return nbinom.logpmf(y, shape, rate / (rate + exposure)).sum(1) + norm.logpdf(x).sum(1)

    return model, lambda: around_mode(log_f, [0.0, 0.0], 15)


@problem
def rare_events():
    """120 beta rates near zero, many of them with no success."""
    rng = np.random.default_rng(2)
    n = rng.integers(5, 30, 120)
    k = betabinom.rvs(n, 0.8, 9, random_state=rng)

    def model(v, math):
        v("k", "Binomial", n, v("p", "Beta", v("a", "LogNormal", 0, 1), v("b", "LogNormal", 2, 1), shape=120), obs=k)

    def log_f(x):
        return betabinom.logpmf(k, n, *np.exp(x.T)[..., None]).sum(1) + norm.logpdf(x, [0, 2]).sum(1)

    return model, lambda: around_mode(log_f, [0.0, 2.0], 25)


@problem
def rare_shares():
    """25 Dirichlet rows with an unknown concentration. As that falls, the empty cells' logits spread fast."""
    rng, base = np.random.default_rng(8), np.array([0.5, 0.3, 0.15, 0.05])
    y = np.array([rng.multinomial(12, rng.dirichlet(5 * base)) for _ in range(25)])

    def model(v, math):
        v("y", "Multinomial", 12, v("p", "Dirichlet", v("size", "LogNormal", 1, 1) * base, shape=25), obs=y)

    def log_f(t):
        return dirichlet_multinomial.logpmf(y, np.exp(t)[:, None, None] * base, 12).sum(1) + norm.logpdf(t, 1)

    return model, lambda: on_grid(log_f, (-2, 7))


@problem
def mostly_zeros():
    """16 gamma rates, 13 of them with no event. The shape can be so small that the rates underflow."""
    y = np.array([0, 0, 0, 0, 0, 1, 0, 0, 7, 0, 0, 0, 2, 0, 0, 0])

    def model(v, math):
        shape = v("shape", "Exponential", 1.0)
        v("y", "Poisson", v("rate", "Gamma", shape, shape / v("mean", "LogNormal", 0, 1), shape=16), obs=y)

    def log_f(a, b):
        shape, mean = np.exp(a)[..., None], np.exp(b)[..., None]
        return nbinom.logpmf(y, shape, shape / (shape + mean)).sum(-1) - np.exp(a) + a + norm.logpdf(b)

    return model, lambda: on_grid(log_f, (-10, 3), (-5, 6))


def rows(count):
    """A regression on three predictors, with known noise."""
    rng = np.random.default_rng(18)
    x = rng.normal(size=(count, 3))
    y = rng.normal(x @ [1.0, -0.5, 0.0])

    def model(v, math):
        v("y", "Normal", math.dot(x, v("b", "Normal", 0, 1, shape=3)), 1.0, obs=y)

    precision = x.T @ x + np.eye(3)
    fit = (x.T @ y) @ np.linalg.solve(precision, x.T @ y)
    return model, lambda: norm.logpdf(y).sum() + (fit - np.linalg.slogdet(precision)[1]) / 2


problem(rows)
HARD = [
    "deep_funnel", "local_level", "volatility", "counts400", "unequal_modes", "relabelled",
    "heavy_tails", "bananas", "hyperbola", "needle", "far_tail", "horseshoe",
    "wide_ridge", "gamma_rates", "rare_events", "rare_shares", "mostly_zeros",
]  # fmt: skip
