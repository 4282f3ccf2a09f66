"""Reads a NumPyro model function."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers
from numpyro.primitives import Messenger

from bfbridge.backends import numpyro_distributions as families
from bfbridge.backends import refusals
from bfbridge.errors import ModelError
from bfbridge.target import Array, Choose, Model, Observed, Site, Terms, Values, bijections
from bfbridge.target.compiled import Program, float64

Message = dict[str, Any]
_STEP = "_scan_current_index"


class _Substitute(handlers.substitute):
    """Offers sample sites alone, and leaves be a value that the model itself has substituted."""

    def __init__(self, function: Callable[..., Any], value_of: Callable[[Message], Array]) -> None:
        def offer(site: Message) -> Array:
            if site["type"] != "sample" or isinstance(site["fn"], dist.Unit):
                return None
            if not site["is_observed"] and isinstance(families.innermost(site["fn"]), dist.Delta):
                site["infer"]["fixed"] = True
                return site["fn"].sample(None)
            if not site["is_observed"] and site["value"] is not None:
                site["infer"]["fixed"] = True
                return None
            return value_of(site)

        super().__init__(function, substitute_fn=offer)


class _RefuseSubsampling(Messenger):
    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise ModelError(
                f"Plate '{msg['name']}' subsamples, which makes the likelihood random. Remove subsample_size."
            )


def _trace(function: Callable[[], Any], value_of: Callable[[Message], Array], key: Array = 0) -> dict[str, Message]:
    # NumPyro's own validation fails on NumPy data under jit, and skips parameters; log_density checks both.
    with numpyro.validation_enabled(False), _RefuseSubsampling():
        return handlers.trace(_Substitute(handlers.seed(function, key), value_of)).get_trace()


def _samples(trace: Mapping[str, Message]) -> dict[str, Message]:
    return {name: site for name, site in trace.items() if site["type"] == "sample" and not site["infer"].get("fixed")}


def _shape(site: Message) -> tuple[int, ...]:
    return (*site["kwargs"].get("sample_shape", ()), *site["fn"].shape())


def _transform(name: str, fn: dist.Distribution) -> Any:
    if families.support(fn) is dist.constraints.sphere:
        raise ModelError(
            f"'{name}' lies on a sphere. Reparameterise it with numpyro.infer.reparam.ProjectedNormalReparam."
        )
    return dist.biject_to(families.support(fn))


def _survey(function: Callable[[], Any]) -> tuple[dict[str, Message], dict[tuple[str, str], Array]]:
    """A trace, and the concrete facts in it. A fact that depends on a latent variable is None."""
    trace: dict[str, Message] = {}

    def facts(zero: Array) -> dict[tuple[str, str], Array]:
        def stand_in(site: Message) -> Array:
            if site["is_observed"]:
                return None
            if site["fn"].support.is_discrete:
                return jnp.zeros(_shape(site), int) + zero.astype(int)
            return jnp.ones(_shape(site)) + zero

        trace.update(_trace(function, stand_in))
        found = {}
        for name, site in _samples(trace).items():
            found[name, "mask"] = families.mask(site["fn"])
            found[name, "scale"] = 1.0 if site["scale"] is None else site["scale"]
            if site["is_observed"]:
                found[name, "value"] = jnp.asarray(site["value"])
            else:
                # The support may hold tracers, which are of no use once this trace has ended.
                site["transform"] = None if site["fn"].support.is_discrete else _transform(name, site["fn"])
                found |= {(name, key): value for key, value in families.facts(site["fn"]).items()}
        return found

    with float64():
        closed, shapes = jax.make_jaxpr(facts, return_shape=True)(0.0)
        jaxpr = closed.jaxpr.replace(constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars])
        keys, concrete = sorted(shapes), {}
        for key in keys:
            part, used = dce_jaxpr(jaxpr, [key == other for other in keys])
            constants = [value for value, flag in zip(closed.consts, used, strict=False) if flag]
            concrete[key] = None if used[-1] else np.asarray(jax.core.eval_jaxpr(part, [], *constants)[0])
    return trace, concrete


def _site(name: str, trace: Mapping[str, Message], facts: Mapping[tuple[str, str], Array]) -> Site:
    site, mask = trace[name], facts[name, "mask"]
    fn, shape = site["fn"], tuple(jnp.shape(site["value"]))
    base = families.innermost(fn)
    family, support = type(base).__name__, families.support(fn)
    if name.endswith("_unwrapped") and name.replace("_unwrapped", "_factor") in trace:
        raise ModelError(
            f"'{name}' comes from CircularReparam, whose density repeats for ever and so has infinite mass. "
            "Remove the reparameterisation: a plain VonMises works."
        )
    if facts[name, "scale"] is None or np.any(facts[name, "scale"] != 1):
        raise ModelError(
            f"'{name}' is under handlers.scale, so its prior is not normalised. Move it out of the handler."
        )
    missing_data = name.endswith("_unobserved") and name.replace("_unobserved", "_observed") in trace
    if not missing_data and (mask is None or not mask.all()):
        raise ModelError(f"'{name}' is masked, which makes its prior flat and improper. Remove the mask.")
    if not support.is_discrete and any(word in family for word in ("Censored", "Hurdle", "ZeroInflated")):
        raise refusals.point_masses(name, family)
    integers, prior, mend = None, families.normalisation(fn), ""
    if support.is_discrete:
        if support.event_dim:
            raise refusals.tied_counts(name, family)
        low, high = facts.get((name, "low")), facts.get((name, "high"))
        integers = (-np.inf if low is None else float(low.min()), np.inf if high is None else float(high.max()))
    elif isinstance(base, dist.ImproperUniform) and families.is_interval(support):
        prior, mend = "normalised", f"'{name}' is flat on a bounded interval, and was given the Uniform's density."
    parameters = {key[1][4:]: value for key, value in facts.items() if key[0] == name and key[1].startswith("arg:")}
    return Site(
        name=name,
        shape=shape,
        free_shape=shape if integers else tuple(site["transform"].inverse_shape(shape)),
        family=family,
        description=families.describe(fn, parameters),
        dims=_plates(site),
        support=type(support).__name__.strip("_").lower(),
        transform="identity" if integers else type(site["transform"]).__name__,
        elementwise=not base.event_shape and not site.get("_control_flow_done"),
        integers=integers,
        prior=prior,
        safe_range=bijections.safe_range(family, shape),
        mend=mend,
    )


def _plates(site: Message) -> tuple[str, ...] | None:
    frames = sorted(site["cond_indep_stack"], key=lambda frame: frame.dim)
    fits = tuple(frame.size for frame in frames) == tuple(jnp.shape(site["value"]))
    return tuple(frame.name for frame in frames) if frames and fits else None


def _observed(name: str, site: Message, facts: Mapping[tuple[str, str], Array]) -> tuple[Observed, np.ndarray]:
    value, mask, fn = facts[name, "value"], facts[name, "mask"], site["fn"]
    if value is None:
        raise ModelError(
            f"The obs= of '{name}' depends on a latent variable, so it is not data and its density may be part of "
            "the prior. Give the variable a proper prior, or use numpyro.factor and declare it with potentials=."
        )
    if mask is None:
        mask = np.array(True)  # A mask that is itself latent selects between terms; it hides no data.
    if mask.any():
        mask = mask.reshape(mask.shape + (1,) * fn.event_dim)
        value = np.broadcast_to(value, np.broadcast_shapes(value.shape, mask.shape))
    if np.isnan(np.where(mask, value, 0)).any():
        raise ModelError(
            f"The data of '{name}' contain NaN. Drop those entries, or hide them with obs_mask= or a mask."
        )
    shape = np.broadcast_shapes(value.shape, fn.shape())
    value = value if value.ndim else np.broadcast_to(value, shape)  # One number for a whole plate is meant.
    if 0 < value.size < np.prod(shape):
        raise refusals.repeated_data(name, value.shape, fn.shape())
    observed = Observed(
        name, families.describe(fn, {}), fn.support.is_discrete, mask, _plates(site), value.dtype == np.float32
    )
    return observed, value.astype(float if value.dtype.kind == "f" else int)


def _bind(function: Callable[..., Any], args: tuple, kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise ModelError(
            f"The model cannot be called: {error}. Pass its arguments as model_args or model_kwargs."
        ) from error
    bound.apply_defaults()
    return bound


def read(
    function: Callable[..., Any],
    args: tuple,
    kwargs: Mapping[str, Any],
    potentials: Mapping[str, str],
    variables: Collection[str] = (),
) -> Model:
    """`variables` names the arguments that become inputs, beside the observed data."""
    bound = _bind(function, args, kwargs)
    for name in variables:
        if name not in bound.arguments:
            raise ModelError(f"'{name}' is not an argument of the model. Use one of {list(bound.arguments)}.")

    def call(inputs: Values) -> Any:
        arguments = {
            name: inputs[name] if name in variables else families.widen(value)
            for name, value in bound.arguments.items()
        }
        changed = inspect.BoundArguments(bound.signature, arguments)  # type: ignore[arg-type]
        return function(*changed.args, **changed.kwargs)

    inputs = {name: np.asarray(bound.arguments[name], float) for name in variables}
    trace, facts = _survey(partial(call, inputs))
    samples = _samples(trace)
    roles = {name: potentials.get(name) for name, site in samples.items() if isinstance(site["fn"], dist.Unit)}
    sites = tuple(_site(name, samples, facts) for name, site in samples.items() if not site["is_observed"])
    observed, notes = [], []
    for name, site in samples.items():
        if site["is_observed"] and name not in roles:
            seen, inputs[name] = _observed(name, site, facts)
            observed.append(seen)
            if (facts[name, "scale"] is None or np.any(facts[name, "scale"] != 1)) and potentials.get(
                name
            ) != "likelihood":
                raise ModelError(
                    f"'{name}' is under handlers.scale, so its likelihood is raised to a power and is not normalised. "
                    "Remove the handler or, if these are frequency weights, pass "
                    f"potentials={{'{name}': 'likelihood'}}."
                )
            if families.normalisation(site["fn"]) == "custom":
                notes.append(refusals.custom_likelihood_note(name))
    for name, site in trace.items():
        if site["type"] == "param" and not (name.endswith("_centered") and name[:-8] + "decentered" in trace):
            notes.append(f"'{name}' is a numpyro.param: the evidence is conditional on its initial value.")
        elif site["type"] == "sample" and name not in samples:
            notes.append(f"'{name}' is held at a fixed value, and its prior plays no part.")
    data_names = {seen.name for seen in observed}

    def evaluate(choose: Choose, inputs: Values) -> dict[str, Message]:
        def value_of(site: Message) -> Array:
            name = site["name"]
            if name in data_names:
                return jnp.asarray(inputs[name])
            return choose(name, families.bijection(site["fn"]), site["infer"].get(_STEP))

        return _trace(partial(call, inputs), value_of)

    def run(choose: Choose, inputs: Values) -> Terms:
        with numpyro.validation_enabled(False):
            found = _samples(evaluate(choose, inputs))
            latent = {site.name: found[site.name] for site in sites}
            return Terms(
                {name: site["value"] for name, site in latent.items()},
                {name: families.bijection(site["fn"]) for name, site in latent.items()},
                {name: _log_density(site) for name, site in found.items()},
            )

    def derive(values: Values, inputs: Values) -> dict[str, Array]:
        found = evaluate(lambda name, _, step: values[name] if step is None else values[name][step], inputs)
        return {name: jnp.asarray(site["value"]) for name, site in found.items() if site["type"] == "deterministic"}

    dims = {name: plates for name, site in trace.items() if "cond_indep_stack" in site and (plates := _plates(site))}
    return Model(
        backend="numpyro",
        sites=sites,
        observed=tuple(observed),
        potentials=roles,
        inputs=inputs,
        run=run,
        derive=derive,
        draw=_Sampler(call, data_names),
        coords=getattr(function, "coords", {}),
        dims=dims | dict(getattr(function, "dims", {})),
        notes=tuple(notes),
    )


def _log_density(site: Message) -> Array:
    # Entries that obs_mask leaves unused get their own density back, so that they integrate to one.
    density = families.log_density(families.widen(site["fn"]), site["value"], masked=site["is_observed"])
    return density if site["scale"] is None else site["scale"] * density


class _Sampler:
    """Forward draws of a model, with one program for each combination of given and wanted variables."""

    def __init__(self, call: Callable[[Values], Any], data_names: Collection[str]) -> None:
        self._call, self._data_names = call, data_names
        self._programs: dict[tuple, Program | None] = {}

    def _draw_one(self, names: tuple[str, ...], inputs: Values, seed: Array, given: Values) -> dict[str, Array]:
        order: dict[str, int] = {}

        def value_of(site: Message) -> Array:
            name, step = site["name"], site["infer"].get(_STEP)
            if name in self._data_names and name not in names:
                return jnp.asarray(inputs[name])
            shape = np.broadcast_shapes(_shape(site), jnp.shape(site["value"])) if site["is_observed"] else _shape(site)
            stream = jnp.stack([seed, order.setdefault(name, len(order)), 0 if step is None else step])
            known = given.get(name) if step is None or name not in given else given[name][step]
            kind = int if site["fn"].support.is_discrete else float
            if name not in names:
                return (jnp.zeros(shape) if known is None else known).astype(kind)
            value = families.draw(site["fn"], shape, stream)
            return (value if known is None else jnp.where(jnp.isnan(known), value, known)).astype(kind)

        trace = _trace(partial(self._call, inputs), value_of)
        return {name: trace[name]["value"] for name in names}

    def __call__(
        self, rng: np.random.Generator, count: int, inputs: Values, given: Values, names: tuple[str, ...]
    ) -> Any:
        given = {name: np.asarray(value, float) for name, value in given.items()}
        seeds, batch = rng.integers(2**62, size=count), 8192 if count > 2048 else 256
        key = (names, batch, *given)
        if key not in self._programs:
            try:
                row = {name: value[0] for name, value in given.items()}
                self._programs[key] = Program(partial(self._draw_one, names), inputs, seeds[0], row, batch=batch)
            except (NotImplementedError, ImportError):
                self._programs[key] = None
        program = self._programs[key]
        return program and program(inputs, seeds, given)
