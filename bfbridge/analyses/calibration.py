"""Whether hypotheses given a posterior probability near q are true a share q of the time."""

import numpy as np
from scipy import special, stats

BINS = 10
_RESAMPLES = 3999


def bins(probabilities: np.ndarray) -> np.ndarray:
    return np.minimum((probabilities * BINS).astype(int), BINS - 1)


def p_value(probabilities: np.ndarray, truths: np.ndarray, rng: np.random.Generator) -> float:
    """How often truths drawn from the stated probabilities would depart from them as far as these do.

    `probabilities` has a row for each data set and a column for each hypothesis. For each hypothesis, the departures
    are an overall excess, which a wrong constant gives, a trend in the log odds, and an excess in each bin.
    """
    count, models = probabilities.shape
    log_odds = np.clip(special.logit(probabilities), -10, 10)[..., None]
    contrasts = np.dstack([np.ones_like(log_odds), log_odds, bins(probabilities)[..., None] == np.arange(BINS)])
    # The 1 stops a nearly empty bin, whose excess is far from normal, from drowning the rest.
    contrasts /= np.sqrt(1 + np.einsum("nm,nmc->mc", probabilities * (1 - probabilities), contrasts**2))
    ends = probabilities.cumsum(1)[:, :-1]

    def departure(truths: np.ndarray, axis: int) -> np.ndarray:
        scores = [((truths == model) - probabilities[:, model]) @ contrasts[:, model] for model in range(models)]
        return np.abs(scores).max(axis=(0, -1))

    def drawn(size: tuple[int, ...]) -> np.ndarray:
        return (rng.random(size)[..., None] > ends).sum(-1)

    batch = max(2**21 // (count * models), 1)
    test = stats.monte_carlo_test(truths, drawn, departure, n_resamples=_RESAMPLES, batch=batch, alternative="greater")
    return float(test.pvalue)
