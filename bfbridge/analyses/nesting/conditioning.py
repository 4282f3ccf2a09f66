"""The null that a density ratio tests: the model with its prior conditioned on the null value."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from bfbridge import prior_mass
from bfbridge.analyses.nesting import pivots, smoothing
from bfbridge.analyses.nesting.joint import Joint, including, prior_of
from bfbridge.analyses.nesting.quantities import Point
from bfbridge.errors import ModelError
from bfbridge.messages import quoted
from bfbridge.target import Choose, Model, Target, Terms, Values

_PINNED = "the density at the null"  # the name of a potential
_PROBES = 32


@dataclass(frozen=True)
class Conditioned:
    target: Target  # with a normalised prior
    fillers: list[int]  # its columns that were solved for
    log_prior_ordinate: float | None  # None where the ratio does not need it, and it has no closed form
    entangled: list[str]  # the variables whose prior the conditioning alters
    notes: tuple[str, ...]


def _split(joint: Joint, null: Point) -> tuple[dict[str, np.ndarray], Point]:
    """The arrays, NaN where free, for variables that can simply be fixed, and the rest of the null."""
    pins: dict[str, np.ndarray] = {}
    rest = []
    for quantity, value in null.parts:
        name, positions = quantity.elements or ("", np.zeros(0, int))
        site = joint.sites.get(name)
        if site and (site.elementwise or len(positions) == np.prod(site.shape)) and joint.read_by([quantity]) == {name}:
            pin = pins.setdefault(name, np.full(site.shape, np.nan))
            if not np.isnan(pin.flat[positions]).all() or (site.integers and np.any(value % 1)):
                raise ModelError(f"Cannot test {null}. Name each element once, and give a discrete one a whole number.")
            pin.flat[positions] = value
        else:
            rest.append((quantity, value))
    return pins, Point(tuple(rest))


def log_pinned_densities(joint: Joint, pins: Values, count: int) -> dict[str, np.ndarray]:
    """The prior density of the fixed elements, given `count` of the draws. Pins may have that leading axis."""
    values = {}
    for name, site in joint.sites.items():
        drawn = joint.draws.get(name, np.zeros((1, *site.shape)))
        drawn = drawn[np.linspace(0, len(drawn) - 1, count).astype(int)]
        values[name] = np.where(np.isnan(pins[name]), drawn, pins[name]) if name in pins else drawn
    terms = joint.target.constrained_densities(values)
    own = {name: _own(terms[name], pin, np) for name, pin in pins.items()}
    return {name: term.reshape(count, -1).sum(1) for name, term in own.items()}


def log_exact_prior(joint: Joint, null: Point, points: np.ndarray) -> np.ndarray | None:
    """The prior density at rows of values of one variable's elements, if it has no parents and no restriction."""
    pins, rest = _split(joint, null)
    if rest.parts or len(null.parts) > 1 or joint.target.log_prior_mass or any(map(joint.target.reads.get, pins)):
        return None
    name, positions = null.quantities[0].elements or ("", [])
    rows = np.tile(pins[name].ravel(), (len(points), 1))
    rows[:, positions] = points
    return log_pinned_densities(joint, {name: rows.reshape(-1, *pins[name].shape)}, len(points))[name]


def _own(density: np.ndarray, pin: np.ndarray, xp: object = jnp) -> np.ndarray:
    return xp.where(np.isnan(pin), 0.0, density) if np.isnan(pin).any() else density  # type: ignore[attr-defined]


def _with_pinned_density(model: Model, pins: Values) -> Model:
    def run(choose: Choose, inputs: Values) -> Terms:
        terms = model.run(choose, inputs)
        density = sum(jnp.sum(_own(terms.log_densities[name], pin)) for name, pin in pins.items())
        return terms._replace(log_densities={**terms.log_densities, _PINNED: density})

    return replace(model, run=run, potentials={**model.potentials, _PINNED: "prior"})


def _no_limit(null: Point, state: str) -> ModelError:
    return ModelError(
        f"The prior density of '{null.subject}' is {state} at {null}, so conditioning on that value gives no null "
        "model. Write the null that you mean and pass it as null_model=, test an interval with hypothesis(), or, for "
        "effects that share a scale, test that scale."
    )


def _refuse_infinite(joint: Joint, prior: Target, null: Point) -> None:
    """The conditioned prior has infinite mass if it does not fall away toward a bound, as in the horseshoe."""
    bounded = [name for name in prior.slices if "real" not in prior.sites[name].support]
    columns = [column for name in bounded for column in range(prior.dim)[prior.slices[name]]]
    if not columns:
        return
    outward = np.vstack([sign * np.eye(prior.dim)[columns] for sign in (-1, 1)])
    for row in joint.rng.permutation(joint.positions(prior))[:4]:
        density, _, gradient = prior.gradients(np.where(outward == 0, row, 60 * outward))
        near = prior.gradients(np.where(outward == 0, row, 30 * outward)).log_prior
        if np.any(np.isfinite(density) & (density > near - 0.003) & ((gradient * outward).sum(1) > -1e-4)):
            raise _no_limit(null, "infinite")


def _pinned(joint: Joint, pins: dict[str, np.ndarray], null: Point) -> Conditioned:
    full, notes = joint.target, []
    target = Target.of(full.model, pins)
    present = set(target.layout.prior_terms)
    # A fixed variable's density tilts the prior of its ancestors, which matters if anything else reads them.
    ancestors = {name: prior_mass.with_ancestors(full, full.reads[name]) for name in pins}
    tilting = {name: pin for name, pin in pins.items() if ancestors[name] & present}
    densities = log_pinned_densities(joint, pins, _PROBES)
    for name in (name for name, density in densities.items() if not np.isfinite(density).any()):
        inside = pins[name] + 1e-9 * (joint.draws.get(name, pins[name][None]).mean(0) - pins[name])
        if (
            joint.sites[name].integers
            or not np.isfinite(log_pinned_densities(joint, pins | {name: inside}, _PROBES)[name]).any()
        ):
            raise ModelError(
                f"The prior of '{name}' does not reach {null}, so there is no ratio. Test a value that it allows, "
                "or use bayes_factor() with a null model."
            )
        state = "infinite" if np.any(densities[name] > 0) else "zero"
        if name in tilting:
            raise _no_limit(null, state)
        notes.append(f"The prior density of '{name}' is {state} at the null, so this is the limit of the ratio.")
    for term in (term for term in full.layout.prior_terms if term not in joint.sites and term not in present):
        _refuse_ruled_out(joint, term, pins, null)
    if tilting:
        tilted = _with_pinned_density(full.model, tilting)
        target = Target.of(tilted, pins)
        # The free elements of a fixed variable integrate to one, and would hide a scale's pull toward zero.
        whole = {name: np.where(np.isnan(pin), np.nanmean(pin), pin) for name, pin in tilting.items()}
        _refuse_infinite(joint, prior_mass.part(Target.of(tilted, pins | whole), [_PINNED]), null)
    target = prior_mass.normalised(target, joint.rng, joint.budget, joint.improper)
    known = all(
        name in tilting or full.reads[name] <= {p for p in pins if not np.isnan(pins[p]).any()} for name in pins
    )
    ordinate = (
        sum(densities[name][0] for name in pins if name not in tilting) + target.log_prior_mass - full.log_prior_mass
    )
    tied = [{term} | full.reads[term] for term in present & full.reads.keys() if full.reads[term] & pins.keys()]
    entangled = set().union(*tied, *(ancestors[name] for name in tilting)) & present
    return Conditioned(
        target,
        [],
        float(ordinate) if known else None,
        [name for name in joint.sites if name in entangled],
        tuple(notes),
    )


def _refuse_ruled_out(joint: Joint, term: str, pins: Values, null: Point) -> None:
    """A potential on the fixed variables alone has no part in the null, but it may rule the value out."""
    values = {name: joint.draws.get(name, np.zeros((1, *site.shape)))[:1] for name, site in joint.sites.items()}
    inside = {
        name: np.where(np.isnan(pin), values[name], pin + 1e-9 * (values[name] - pin)) for name, pin in pins.items()
    }
    if not np.isfinite(joint.target.constrained_densities(values | inside)[term]).all():
        raise ModelError(
            f"The prior constraint '{term}' rules out {null}. Test a value that it allows, "
            "or use bayes_factor() with a null model."
        )


def condition(joint: Joint, null: Point) -> Conditioned:
    joint.refuse_improper(null.quantities)
    pins, rest = _split(joint, null)
    found = _pinned(joint, pins, null) if pins else Conditioned(joint.target, [], 0.0, [], ())
    if not rest.parts:
        return found
    names = joint.read_by(rest.quantities)
    target = including(found.target, names)
    prior = prior_of(target, names)
    if not prior.dim:
        raise ModelError(f"In {null}, the other restrictions already fix '{rest.subject}'. Leave it out.")
    chosen = pivots.choose(joint, prior, rest)
    surface = pivots.solved(joint, prior, rest, chosen)
    _refuse_infinite(joint, surface, null)
    if any(target.reads[name] for name in names):  # Down a funnel no one coordinate shows it, but draws do.
        first = joint.values(prior, rest.quantities, joint.prior_positions(prior, 20_000))[None, :, :1]
        if smoothing.density(first, rest.value[:1]).kind == "pile up":
            raise _no_limit(null, "infinite")
    joint.budget.stage("measuring the prior density")
    ordinate = joint.integrate(surface)
    if ordinate.log_value == -np.inf:
        raise _no_limit(null, "zero")
    conditioned = replace(
        pivots.solved(joint, target, rest, chosen),
        log_prior_mass=target.log_prior_mass + ordinate.log_value,
        log_prior_mass_error=float(np.hypot(target.log_prior_mass_error, ordinate.error)),
        problems=(*target.problems, *(f"In measuring the prior density: {text}" for text in ordinate.problems)),
    )
    entangled = {*found.entangled, *(names if prior.dim > len(chosen) else ())}
    return Conditioned(
        conditioned,
        [pivot.column(target) for pivot in chosen],
        None if found.log_prior_ordinate is None else found.log_prior_ordinate + ordinate.log_value,
        [name for name in joint.sites if name in entangled],
        found.notes,
    )


def nesting_note(null: Point, entangled: list[str]) -> tuple[str, ...]:
    note = (
        f"In the prior, '{null.subject}' is not independent of {quoted(entangled)}. The null tested here has the "
        f"alternative's prior conditioned on {null}, which may not be the null that you would write. To test your "
        "own, pass model= and null_model=."
    )
    return (note,) * bool(entangled)
