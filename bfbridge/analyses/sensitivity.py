"""The Bayes factor as a function of a prior's hyperparameter."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from bfbridge.analyses import contenders
from bfbridge.analyses.contenders import Contender, NothingToVary
from bfbridge.analyses.curves import Curve, estimated
from bfbridge.api import Options, child_seeds, evidence_with, seed_of
from bfbridge.errors import ModelError
from bfbridge.messages import located, suggest
from bfbridge.results import Evidence
from bfbridge.spec import Hypothesis, Spec
from bfbridge.spec.statements import ancestors

POINTS = 30


class Sensitivity(Curve):
    """The Bayes factor at each value of a hyperparameter. `stated` is the models' own value, if they have one."""

    @property
    def conclusions(self) -> list[tuple[float, float, str]]:
        """The first value, the last value and the conclusion of each stretch over which that stays the same."""
        clear = self._sides(2) == self._sides(-2)
        texts = [
            "the result is not reliable"
            if failed
            else f"the data favour {self._side_text(side)}"
            if sure
            else "the Bayes factor is within two errors of the threshold"
            for side, sure, failed in zip(self._sides(), clear, self.failures, strict=True)
        ]
        runs = [list(run) for _, run in groupby(range(len(texts)), texts.__getitem__)]
        return [(float(self.values[run[0]]), float(self.values[run[-1]]), texts[run[0]]) for run in runs]

    @property
    def stands(self) -> tuple[float, float] | None:
        """The range of values tried over which the conclusion at the stated value stands."""
        if self.stated is None or not self.reference.reliable:
            return None
        return next((low, high) for low, high, _ in self.conclusions if low <= self.stated <= high)

    def _title(self) -> str:
        return f"Sensitivity to {self.name}"

    def _findings(self) -> list[str]:
        places = {"lowest": int(self.log_bf10.argmin()), "highest": int(self.log_bf10.argmax())}
        if self.stated is not None:
            places = {"as stated": self.values.tolist().index(self.stated)} | places
        places = {label: index for label, index in places.items() if self.trusted[index]}
        values = (
            f"{self._value_text(i)} at {self.name} = {self.values[i]:.4g} ({label})" for label, i in places.items()
        )
        return [f"BF10 is {', '.join(values)}."] * bool(places) + [
            f"For {self.name} {f'from {low:.4g} to' if low < high else '='} {high:.4g}, {text}."
            for low, high, text in self.conclusions
        ]


def _grid(vary: Mapping[str, Sequence[float]] | None) -> tuple[str, np.ndarray]:
    if not isinstance(vary, Mapping) or len(vary) != 1:
        raise ModelError("Name one hyperparameter and its range or values, as in vary={'scale': [0.1, 2.0]}.")
    ((name, given),) = vary.items()
    values = np.asarray(given)
    if values.dtype.kind not in "fiu" or not np.isfinite(values).all() or len(values := np.unique(values)) < 2:
        raise ModelError(f"vary gives '{name}' {given!r}. Use two finite numbers for a range, or more for a list.")
    spaced = np.geomspace if values[0] > 0 else np.linspace
    return name, spaced(values[0], values[1], POINTS) if len(values) == 2 else values.astype(float)


def _with_stated(values: np.ndarray, stated: float | None) -> np.ndarray:
    return values if stated is None else np.union1d(values[~np.isclose(values, stated, 1e-9, 0)], [stated])


def _rebuilt(
    name: str, values: np.ndarray, models: Sequence[Contender], settings: Options, seed: int
) -> list[Evidence]:
    """The evidences of one model for each value. A model that recurs is estimated once."""
    if contenders.have_closed_forms(models, settings):
        return [evidence_with(settings, model, seed) for model, _ in models]
    from bfbridge.fitting import prepare

    rng, stops = np.random.default_rng(seed), {}
    for value, (model, pins) in zip(values, models, strict=True):
        if (key := (id(model), repr(pins))) not in stops:
            with located(f"{name} = {value:g}"), (budget := settings.budget(polish=False)).running("", False):
                source = settings.read(model)
                stops[key] = source, prepare(source, rng, budget, pins, settings.shared_improper)
    found = dict(zip(stops, estimated(list(stops.values()), settings, int(rng.integers(2**62))), strict=True))
    return [found[id(model), repr(pins)] for model, pins in models]


def sensitivity(
    alternative: Any = None,
    null: Any = None,
    *,
    vary: Mapping[str, Sequence[float]] | None = None,
    build: Callable[[float], Any] | None = None,
    threshold: float = 3.0,
    same_data: bool = False,
    random_seed: Any = None,
    **options: Any,
) -> Sensitivity:
    """The Bayes factor as a function of one hyperparameter.

    Parameters
    ----------
    alternative, null
        Models as for `bayes_factor`, or one Spec of two hypotheses.
    vary
        One name with a range, as in `{"scale": [0.1, 2.0]}`, or with three or more values. It names a number of a spec,
        a `pm.Data`, a NumPyro argument or a Bambi term, and changes in every model that has it. By default it is the
        spec's `[sensitivity]` table.
    build
        In place of `alternative`: a function of the value that returns it, or the pair `(alternative, null)`.
    threshold
        The Bayes factor, in either direction, that counts as a conclusion.

    Other keywords are those of `bayes_factor`. `max_seconds` applies to each estimate.
    """
    contenders.check_threshold(threshold)
    if build and alternative is not None:
        raise ModelError("Pass either an alternative or build=, which returns one.")
    spec = alternative.spec if isinstance(alternative, Hypothesis) else alternative
    name, values = _grid(spec.sensitivity if vary is None and isinstance(spec, Spec) else vary)
    seed, stated = seed_of(random_seed), None
    if build:
        built = [build(value) for value in values.tolist()]
        pairs = [contenders.pair(*(each if isinstance(each, tuple) else (each, null))) for each in built]
        if len({id(list(each.values())[-1][0]) for each in pairs}) < len(pairs):
            raise ModelError("build= returned the same alternative twice. Make a new one for each value.")
    else:
        pairs = [contenders.pair(alternative, null)]
    models = [model for model, _ in pairs[0].values()]
    settings = contenders.settings_for(models, options)
    users = [model for model in models if _uses(model, name) and not build]
    if not (build or users) and all(isinstance(model, Hypothesis) for model in models):
        choices = [key for key in models[-1].spec.constants if any(_uses(model, key) for model in models)]
        raise NothingToVary(f"Neither hypothesis uses '{name}'. {suggest(name, choices)}")
    if users:
        if name not in users[-1].spec.constants or not all(isinstance(model, Hypothesis) for model in models):
            raise ModelError(f"'{name}' must be a single number of a spec that gives both models. Pass build= instead.")
        values = _with_stated(values, stated := float(users[-1].spec.constants[name]))
        varied = [_at(pairs[0], name, value) for value in values.tolist()]  # This also checks each value.
        compiled = all(name in model.hyperparameters for model in users)
        pairs = pairs if compiled and not contenders.have_closed_forms(pairs[0].values(), settings) else varied
    seeds = dict(zip(pairs[0], child_seeds(seed, 2), strict=True))
    if len(pairs) > 1:
        runs = dict(zip(seeds, zip(*(each.values() for each in pairs), strict=True), strict=True))
        evidences = {key: _rebuilt(name, values, run, settings, seeds[key]) for key, run in runs.items()}
    else:
        from bfbridge.analyses import hyperparameters

        sources, stated = hyperparameters.read(models, name, settings)
        values = _with_stated(values, stated)
        evidences = {
            key: hyperparameters.evidences(source, pins, name, values, settings, seeds[key])
            for source, (key, (_, pins)) in zip(sources, pairs[0].items(), strict=True)
        }
    return Sensitivity.of(name, values, evidences, threshold, stated, settings, same_data, seed)


def _uses(model: Any, name: str) -> bool:
    return isinstance(model, Hypothesis) and name in ancestors(model.definition.inputs, model.spec.derived)


def _at(pair: Mapping[str, Contender], name: str, value: float) -> dict[str, Contender]:
    """The pair, with a spec's number changed in the hypotheses that use it."""
    with located(f"{name} = {value:g}"):
        return {
            key: (model.spec.with_values(**{name: value})[model.name] if _uses(model, name) else model, pins)
            for key, (model, pins) in pair.items()
        }
