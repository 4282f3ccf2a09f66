"""What the user gets back: an Evidence for one model, and a BayesFactor for two."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np

from bfbridge import storage
from bfbridge.errors import ModelError
from bfbridge.fingerprint import Fingerprint
from bfbridge.formatting import SCALE_NAME, Page, from_log, grade, probability_text, with_error

METHOD_NAMES = {
    "auto": "annealed importance sampling from a reference density fitted to the posterior",
    "exact": "an exact calculation",
    "smc": "sequential Monte Carlo from the prior",
    "ais": "annealed importance sampling from the prior",
    "nested": "nested sampling",
    "forward": "averaging over draws from the prior",
    "pymc-smc": "PyMC's sequential Monte Carlo sampler",
    "supermodel": "the posterior of a variable that chooses the hypothesis",
}


@cache
def _version(package: str) -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version(package)
    except PackageNotFoundError:
        return "unknown"


def versions(*packages: str) -> dict[str, str]:
    return {package: _version(package) for package in ("bfbridge", "numpy", "scipy", *packages)}


class Saveable:
    def save(self, path: str | os.PathLike) -> None:
        """Write this result as JSON, for `bfbridge.load_result`."""
        storage.write(self, path)


class Displayed:
    """A result that says the same in a terminal and in a notebook."""

    def page(self) -> Page:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.page().text()

    def _repr_html_(self) -> str:
        return self.page().html()


@dataclass(frozen=True, repr=False, eq=False)
class Evidence(Displayed, Saveable):
    """The marginal likelihood of one model. Logs are natural, and `error` is the standard error of the log."""

    log_evidence: float
    error: float
    method: str
    name: str = "model"
    backend: str | None = None
    notes: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()  # the diagnostics that failed, each with what to try
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    priors: Mapping[str, str] = field(default_factory=dict)
    likelihood: Mapping[str, str] = field(default_factory=dict)
    fingerprint: Fingerprint | None = None
    random_seed: int | None = None
    seconds: float = 0.0
    versions: Mapping[str, str] = field(default_factory=dict)
    # Returns the `Fit` behind this result. It does not survive saving or pickling.
    fitted: Callable[[], Any] | None = field(default=None, compare=False)

    @property
    def reliable(self) -> bool:
        return not self.problems

    @cached_property
    def fit(self) -> Any:
        """The model's Target and a source of posterior draws, for analyses to reuse."""
        if self.fitted is None:
            raise ModelError(
                f"The evidence of '{self.name}' was stored without its model. Call evidence() on the model again."
            )
        return self.fitted()

    @cached_property
    def posterior(self) -> Any:
        """ArviZ draws under the model's own names, dims and coords. They are made on first use."""
        return self.fit.posterior()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "fit"} | {"fitted": None}

    def page(self) -> Page:
        source = self.method + (f", {self.backend}" if self.backend else "")
        rows = [("log evidence", with_error(self.log_evidence, self.error)), ("method", source)]
        return Page(f"Evidence for {self.name}", rows, self.problems, self.notes)

    def model_sentence(self) -> str:
        def listed(items: Mapping[str, str]) -> str:
            return "; ".join(f"{name}: {text}" for name, text in items.items())

        priors = f"the priors {listed(self.priors)}" if self.priors else "no free parameter"
        return f"The model '{self.name}' had {priors}" + (
            f", and the likelihood {listed(self.likelihood)}." if self.likelihood else "."
        )

    def paragraph(self) -> str:
        """A methods paragraph, ready to paste."""
        value = f"Its log marginal likelihood was {with_error(self.log_evidence, self.error)}."
        return " ".join(
            [
                self.model_sentence(),
                value,
                method_sentences([self.method], self.error, self.versions, self.random_seed, self.problems),
            ]
        )


def method_sentences(
    methods: list[str], error: float, versions: Mapping[str, str], seed: int | None, problems: tuple[str, ...]
) -> str:
    how = " and ".join(dict.fromkeys(METHOD_NAMES.get(method, method) for method in methods))
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    text = f"This was found by {how}" + (
        f" ({software}{f'; seed {seed}' if error and seed is not None else ''})." if software else "."
    )
    text += " Each stated error is one Monte Carlo standard error." if error else ""
    return " ".join([text, *(["The result failed its diagnostics.", *problems] if problems else [])])


def model_probabilities(logs: np.ndarray, errors: np.ndarray, prior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Posterior model probabilities, with independent errors in the log evidences carried into them."""
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = logs + np.log(prior)
        probability = np.exp(scores - np.logaddexp.reduce(scores))
        slopes = probability[:, None] * (np.eye(len(logs)) - probability)
        return probability, np.minimum(np.sqrt(np.where(slopes == 0, 0, np.square(slopes * errors)).sum(1)), 0.5)


@dataclass(frozen=True, repr=False, eq=False)
class BayesFactor(Displayed, Saveable):
    """How much better the alternative predicted the data than the null. `error` is the standard error of the log."""

    log_bf10: float
    error: float
    method: str
    names: tuple[str, str] = ("alternative", "null")
    prior_probability: float = 0.5  # of the alternative
    bound: Literal["lower", "upper"] | None = None  # set if log_bf10 is only a bound
    notes: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    evidences: tuple[Evidence, ...] = ()  # the alternative's and the null's, where the method has them
    priors: Mapping[str, str] = field(default_factory=dict)  # the alternative's, where there are no evidences
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    random_seed: int | None = None
    versions: Mapping[str, str] = field(default_factory=dict)

    @property
    def reliable(self) -> bool:
        return not self.problems

    @property
    def bf10(self) -> float:
        """Infinite past 1e308; `log_bf10` always holds the value."""
        return math.inf if self.log_bf10 > 709.78 else math.exp(self.log_bf10)

    @property
    def bf01(self) -> float:
        return replace(self, log_bf10=-self.log_bf10).bf10

    def _probabilities(self) -> tuple[np.ndarray, np.ndarray]:
        logs = np.array([min(self.log_bf10, 0.0), min(-self.log_bf10, 0.0)])
        prior = np.array([self.prior_probability, 1 - self.prior_probability])
        return model_probabilities(logs, np.array([self.error, 0.0]), prior)

    @property
    def probability(self) -> float:
        """The posterior probability of the alternative."""
        return float(self._probabilities()[0][0])

    @property
    def probability_error(self) -> float:
        return float(self._probabilities()[1][0])

    @property
    def verdict(self) -> str | None:
        """The grade on the Lee and Wagenmakers scale, or None if the result is not reliable."""
        favours_alternative = self.log_bf10 > 0
        if not self.reliable or self.bound == ("upper" if favours_alternative else "lower"):
            return None
        if abs(self.log_bf10) <= max(2 * self.error, 1e-9):
            return "no evidence either way"
        winner, loser = self.names if favours_alternative else self.names[::-1]
        return f"{'at least ' if self.bound else ''}{grade(self.log_bf10)} evidence for '{winner}' over '{loser}'"

    def _value(self, sign: int) -> str:
        relation = "" if not self.bound else "> " if (self.bound == "lower") == (sign > 0) else "< "
        return relation + from_log(sign * self.log_bf10, self.error, show_error=not self.bound)

    def page(self) -> Page:
        log_text = {"lower": "> ", "upper": "< ", None: ""}[self.bound] + with_error(self.log_bf10, self.error)
        rows = [("BF10", self._value(1)), ("BF01", self._value(-1)), ("log BF10", log_text)]
        if not self.bound:
            for name, prior, *posterior in zip(
                self.names, (self.prior_probability, 1 - self.prior_probability), *self._probabilities(), strict=True
            ):
                rows.append((f"P({name})", f"{probability_text(*posterior)}  (prior {prior:.3g})"))
        rows += [("verdict", f"{self.verdict} ({SCALE_NAME} scale)")] * bool(self.verdict) + [("method", self.method)]
        return Page(
            f"Bayes factor of '{self.names[0]}' (1) over '{self.names[1]}' (0)", rows, self.problems, self.notes
        )

    def paragraph(self) -> str:
        """A methods paragraph, ready to paste."""
        sentences = [f"We compared the hypothesis '{self.names[0]}' (H1) with '{self.names[1]}' (H0)."]
        sentences += [evidence.model_sentence() for evidence in self.evidences]
        if self.priors and not self.evidences:
            sentences.append(
                "The priors were " + "; ".join(f"{name}: {text}" for name, text in self.priors.items()) + "."
            )
        verdict = f", which is {self.verdict} on the scale of {SCALE_NAME}" if self.verdict else ""
        sentences.append(f"The Bayes factor was BF10 {'' if self.bound else '= '}{self._value(1)}{verdict}.")
        methods = self.method.split(" and ")
        return " ".join(
            [*sentences, method_sentences(methods, self.error, self.versions, self.random_seed, self.problems)]
        )
