"""Whether several evidences may be compared at all, and what a reader should know if they are."""

from collections.abc import Collection, Mapping

import numpy as np

from bfbridge.errors import ModelError
from bfbridge.results import Evidence


def check_same_data(evidences: Mapping[str, Evidence], vouched: bool) -> list[str]:
    """Refuse models of different data, unless the user vouches for them. Returns notes."""
    (first, reference), *others = ((name, each.fingerprint) for name, each in evidences.items())
    notes = []
    for name, fingerprint in others:
        if reference is None or fingerprint is None or not (reference.count and fingerprint.count):
            notes.append(
                "Some data enter only through a potential, so it was not checked that the models explain the same data."
            )
        elif not reference.matches(fingerprint):
            if not vouched:
                cause = (
                    "Rows were dropped or counts were pooled"
                    if reference.count != fingerprint.count
                    else "The values differ, or were transformed"
                )
                raise ModelError(
                    f"'{first}' observes {reference} and '{name}' observes {fingerprint}, which are not the same "
                    f"data. {cause}. Observe the same values in both (LogNormal for y, in place of Normal for log y), "
                    "or add the Jacobian as a likelihood potential and pass same_data=True."
                )
            notes.append(
                "The models observe different values; same_data=True vouches that their likelihoods allow for that."
            )
        elif reference.discrete_count != fingerprint.discrete_count:
            notes.append(
                f"One of '{first}' and '{name}' gives the data a probability and the other a density. The ratio then "
                "depends on the unit: it treats each value as a bin of width 1."
            )
    return list(dict.fromkeys(notes))


def _improper_shape(evidence: Evidence, names: list[str]) -> np.ndarray:
    """The named variables' values and joint log prior at fixed unconstrained points."""
    target, rng = evidence.fit.target, np.random.default_rng(0)
    positions = np.zeros((16, target.dim))
    for name in names:
        positions[:, target.slices[name]] = rng.standard_normal(positions[:, target.slices[name]].shape)
    terms, values = target.pointwise(positions, rng), target.constrain(positions, rng, derived=False)
    own = [
        term
        for term in target.layout.prior_terms
        if term in names or (term not in target.sites and target.reads[term] <= set(names))
    ]
    return np.column_stack(
        [sum(terms[term].reshape(16, -1).sum(1) for term in own), *(values[name].reshape(16, -1) for name in names)]
    )


def check_shared_improper(evidences: Mapping[str, Evidence], names: Collection[str]) -> list[str]:
    """The names whose priors really are improper, once they have proved identical in every model."""

    flats = [each.diagnostics.get("flat") for each in evidences.values()]
    if flats[0] and flats.count(flats[0]) == len(flats):  # Closed forms, which need no model to be compiled.
        return list(flats[0])

    def is_improper(evidence: Evidence, name: str) -> bool:
        target = evidence.fitted and evidence.fit.target
        return bool(target and name in target.slices and target.sites[name].prior == "improper")

    shared = []
    for name in sorted(names):
        if not any(name in each.priors or is_improper(each, name) for each in evidences.values()):
            raise ModelError(
                f"shared_improper names '{name}', which is in none of the models. Name a variable with a flat prior."
            )
        lacking = [model for model, each in evidences.items() if not is_improper(each, name)]
        if 0 < len(lacking) < len(evidences):
            raise ModelError(
                f"The improper prior of '{name}' is not in '{lacking[0]}', so its arbitrary constant does not "
                f"cancel. Give '{name}' a proper prior."
            )
        shared += [name] * (not lacking)
    shapes = {model: _improper_shape(each, shared) for model, each in evidences.items()} if shared else {}
    for model, shape in shapes.items():
        first, reference = next(iter(shapes.items()))
        if shape.shape != reference.shape or not np.allclose(shape, reference, atol=1e-9):
            raise ModelError(
                f"The improper prior of {shared} differs between '{first}' and '{model}' in shape, support or "
                "density, so it does not cancel. Write it the same way in both."
            )
    return shared


def automatic_prior_notes(evidences: Mapping[str, Evidence]) -> list[str]:
    """For Bambi models: automatic priors on tested terms, and shared parameters whose priors differ."""
    notes, models = [], list(evidences.values())
    for evidence in models:
        for name, note in evidence.diagnostics.get("automatic_priors", {}).items():
            if any(name not in other.priors or "fixed at" in other.priors[name] for other in models):
                notes.append(note)
    if any("automatic_priors" in evidence.diagnostics for evidence in models):
        shared = [
            name
            for name in models[0].priors
            if all(name in other.priors and "fixed at" not in other.priors[name] for other in models)
        ]
        for name in shared:
            if len(priors := dict.fromkeys(other.priors[name] for other in models)) > 1:
                notes.append(
                    f"The shared '{name}' has different priors ({' against '.join(priors)}), which also moves "
                    "the Bayes factor. Set it in every model, or use null=."
                )
    return list(dict.fromkeys(notes))
