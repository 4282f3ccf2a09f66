"""Everyday problems, from 1 to 302 parameters. The data are generated, or are a few published numbers."""

import numpy as np
from scipy import special, stats
from scipy.stats import cauchy, halfcauchy, halfnorm, norm

from benchmarks.problem import around_mode, normal_nodes, on_grid, problem

# Extra hours of sleep, from Cushny and Peebles (1905) by way of Student (1908).
SLEEP = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])
# Coaching effects in eight schools and their standard errors, from Rubin (1981).
EFFECTS, ERRORS = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15.0, 10, 16, 11, 9, 11, 10, 18]])


@problem
def helping():
    return lambda v, math: v("k", "Binomial", 20, v("p", "Uniform", 0, 1), obs=15), lambda: stats.betabinom.logpmf(
        15, 20, 1, 1
    )


@problem
def assistants():
    k = np.array([0, 10])
    return lambda v, math: v(
        "k", "Binomial", 10, v("p", "Uniform", 0, 1, shape=2), obs=k
    ), lambda: stats.betabinom.logpmf(k, 10, 1, 1).sum()


@problem
def sleep():
    def model(v, math):
        spread = v("spread", "HalfCauchy", 5)
        v("y", "Normal", spread * v("effect", "Cauchy", 0, 0.5**0.5), spread, obs=SLEEP)

    def log_f(effect, t):
        fit = norm.logpdf(SLEEP / np.exp(t)[..., None] - effect[..., None]).sum(-1) - 9 * t
        return fit + cauchy.logpdf(effect, 0, 0.5**0.5) + halfcauchy.logpdf(np.exp(t), 0, 5)

    return model, lambda: on_grid(log_f, (-3, 7), (-2, 5), points=401)


def _conjugate_line(x, y, prior_sd, shape, rate):
    def model(v, math):
        sd = v("precision", "Gamma", shape, rate) ** -0.5
        v("y", "Normal", math.dot(x, v("b", "Normal", 0, sd * prior_sd, shape=len(prior_sd))), sd, obs=y)

    return model, lambda: stats.multivariate_t.logpdf(
        y, shape=rate / shape * (np.eye(len(y)) + x * prior_sd**2 @ x.T), df=2 * shape
    )


@problem
def unscaled():
    rng = np.random.default_rng(1)
    x = np.column_stack([np.ones(42), rng.normal(0, 4, 42)])
    return _conjugate_line(x, rng.normal(x @ [2800, 170], 330), np.array([10, 0.6]), 3.0, 2e5)


@problem
def regression50():
    rng = np.random.default_rng(2)
    x = rng.multivariate_normal(np.zeros(49), np.eye(49) + 4, 1000)
    return _conjugate_line(x, rng.normal(x @ rng.normal(size=49)), np.full(49, 2.0), 2.0, 2.0)


@problem
def simplex():
    counts, alpha = np.array([12, 0, 25, 3, 20]), np.array([1, 0.5, 2, 1, 1])
    return lambda v, math: v(
        "y", "Multinomial", 60, v("p", "Dirichlet", alpha), obs=counts
    ), lambda: stats.dirichlet_multinomial.logpmf(counts, alpha, 60)


@problem
def logistic():
    rng = np.random.default_rng(3)
    x = np.column_stack([np.ones(530), rng.multivariate_normal(np.zeros(5), 0.7 * np.eye(5) + 0.3, 530)])
    y = (rng.logistic(size=530) < x @ [-1, 0.4, 1.1, 0.6, 0.4, 0.3]).astype(int)

    def log_f(b):
        return -np.logaddexp(0, (1 - 2 * y) * (b @ x.T)).sum(1) + norm.logpdf(b, 0, 10).sum(1)

    return lambda v, math: v("y", "Logit", math.dot(x, v("b", "Normal", 0, 10, shape=6)), obs=y), lambda: around_mode(
        log_f, np.zeros(6), 6
    )


@problem
def changepoint():
    y = np.random.default_rng(4).poisson(np.repeat([3.0, 1.6], [40, 60]))

    def model(v, math):
        rate = v("rate", "Gamma", 2, 1, shape=2)
        v("y", "Poisson", math.where(np.arange(100) < v("switch", "DiscreteUniform", 0, 99), rate[0], rate[1]), obs=y)

    def truth():
        days, events = np.arange(100), np.cumsum(y) - y
        parts = sum(
            special.gammaln(2 + k) - (2 + k) * np.log1p(n) for k, n in ((events, days), (y.sum() - events, 100 - days))
        )
        return special.logsumexp(parts) - np.log(100) - special.gammaln(y + 1).sum()

    return model, truth


@problem
def mixture():
    means = np.array([-4.5, 0.0, 5.0])
    y = np.random.default_rng(5).normal(np.tile(means, 20))

    def log_f(mu):
        return np.log(norm.pdf(y[:, None] - mu[:, None]).mean(2)).sum(1) + norm.logpdf(mu, 0, 10).sum(1)

    return lambda v, math: v(
        "y", "Mixture", np.full(3, 1 / 3), v("mu", "Normal", 0, 10, shape=3), 1.0, obs=y
    ), lambda: around_mode(log_f, means, 13) + np.log(6)


def _schools_truth():
    def log_f(t):
        fit = [stats.multivariate_normal.logpdf(EFFECTS, cov=np.diag(ERRORS**2 + np.exp(2 * each)) + 25) for each in t]
        return fit + halfcauchy.logpdf(np.exp(t), 0, 5) + t

    return on_grid(log_f, (-20, 8), points=401)


@problem
def schools():
    def model(v, math):
        v(
            "y",
            "Normal",
            v("mean", "Normal", 0, 5) + v("spread", "HalfCauchy", 5) * v("z", "Normal", 0, 1, shape=8),
            ERRORS,
            obs=EFFECTS,
        )

    return model, _schools_truth


@problem
def funnel():
    def model(v, math):
        v(
            "y",
            "Normal",
            v("effect", "Normal", v("mean", "Normal", 0, 5), v("spread", "HalfCauchy", 5), shape=8),
            ERRORS,
            obs=EFFECTS,
        )

    return model, _schools_truth


@problem
def probit_groups():
    rng = np.random.default_rng(6)
    x = rng.normal(6, 1, (31, 8))
    y = (rng.normal(size=x.shape) < -2.5 + 0.35 * x + rng.normal(0, 0.4, (31, 1))).astype(int)

    def model(v, math):
        b, group = v("b", "Normal", 0, 3, shape=2), v("spread", "HalfNormal", 1) * v("z", "Normal", 0, 1, shape=31)
        v("y", "Bernoulli", math.erfc(-(b[0] + b[1] * x + group[:, None]) / np.sqrt(2)) / 2, obs=y)

    def given(spread):
        nodes, log_weights = normal_nodes(30)

        def log_f(b):
            eta = (b[:, :1, None] + b[:, 1:, None] * x)[..., None] + spread * nodes
            groups = special.log_ndtr((2 * y - 1)[..., None] * eta).sum(2)
            return special.logsumexp(groups + log_weights, axis=2).sum(1) + norm.logpdf(b, 0, 3).sum(1)

        return around_mode(log_f, [-2.5, 0.35], 9) + halfnorm.logpdf(spread)

    # The integrand is even in the spread, so midpoints converge as fast as they would on the whole line.
    return model, lambda: special.logsumexp([given(spread) for spread in np.arange(0.025, 2, 0.05)], b=0.05)


@problem
def counties():
    rng = np.random.default_rng(7)
    county, floor = rng.choice(85, 920, p=rng.dirichlet(np.ones(85))), rng.random(920) < 0.2
    y = rng.normal(rng.normal(1.5, 0.33, 85)[county] - 0.7 * floor, 0.75)

    def model(v, math):
        level = v("level", "Normal", v("mean", "Normal", 0, 10), v("spread", "HalfNormal", 1), shape=85)
        v(
            "y",
            "Normal",
            level[county] + v("slope", "Normal", 0, 10) * floor.astype(float),
            v("noise", "HalfNormal", 1),
            obs=y,
        )

    def log_f(logs):
        found = []
        for spread, noise in np.exp(logs):
            design = np.column_stack([np.full(920, 10), 10 * floor, spread * np.eye(85)[county]])
            left, values, _ = np.linalg.svd(design, full_matrices=False)
            along = y @ left
            fit = (
                norm.logpdf(along, 0, np.hypot(values, noise)).sum()
                + 833 * norm.logpdf(0, 0, noise)
                - (y @ y - along @ along) / (2 * noise**2)
            )
            found.append(fit + np.log(spread * noise * halfnorm.pdf(spread) * halfnorm.pdf(noise)))
        return np.array(found)

    return model, lambda: around_mode(log_f, [-1, -0.3], 11)


@problem
def rates300():
    rng = np.random.default_rng(8)
    n = rng.integers(10, 80, 300)
    k = stats.betabinom.rvs(n, 3, 9, random_state=rng)

    def model(v, math):
        mean, size = v("mean", "Beta", 1, 1), v("size", "LogNormal", 2, 1.5)
        v("k", "Binomial", n, v("p", "Beta", mean * size, (1 - mean) * size, shape=300), obs=k)

    def log_f(p):
        a, b = special.expit([p[:, :1], -p[:, :1]]) * np.exp(p[:, 1:])
        return stats.betabinom.logpmf(k, n, a, b).sum(1) + stats.logistic.logpdf(p[:, 0]) + norm.logpdf(p[:, 1], 2, 1.5)

    return model, lambda: around_mode(log_f, [-1, 2.5], 15)


COMMON = [
    "helping", "assistants", "sleep", "unscaled", "simplex", "logistic", "changepoint",
    "mixture", "schools", "funnel", "probit_groups", "regression50", "counties", "rates300",
]  # fmt: skip
