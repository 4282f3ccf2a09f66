"""Times each feature as a user meets it, in a fresh process: python -m benchmarks.interfaces"""

import subprocess
import sys
import tempfile
import time

COMMANDS = [
    "--help",
    "compare models/assistants.toml",
    "compare models/assistants.toml --backend numpyro",
    "compare models/assistants.toml --backend pymc",
    "compare models/t_test_paired.toml",
    "check models/helping.toml",
    "check models/assistants.toml",
]
CACHE = tempfile.TemporaryDirectory()
SETUP = """
import time, arviz, numpy as np, bfbridge as bfb
from benchmarks import common
from benchmarks.problem import PROBLEMS
quiet = {"progressbar": False, "random_seed": 1}
"""
SLOW_PATH = """
import pymc as pm, pytensor.tensor as pt, pytensor
@pytensor.wrap_py([pt.dvector], [pt.dscalar])
def fit(b):
    return np.asarray(-0.5 * np.square(common.SLEEP - b[0] - b[1] * np.arange(10)).sum())
with pm.Model() as model:
    pm.Potential("fit", fit(pm.Normal("b", shape=2)))
"""


def fitted(name, backend):
    """A model, and draws from a NUTS fit whose time is printed."""
    return f"""
from bfbridge.backends import samplers, sources
model = PROBLEMS["{name}"]().build("{backend}")
source, start = sources.read(model), time.perf_counter()
draws = samplers.nuts(source, np.random.default_rng(0))
print(f"NUTS took {{time.perf_counter() - start:.1f}} s", end="; ")
"""


CACHED = f"""
import jax
jax.config.update("jax_compilation_cache_dir", {CACHE.name!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
model = PROBLEMS["rates300"]().build("numpyro")
"""
MANY_ROWS = """
rng = np.random.default_rng(0)
data = {"y": rng.integers(2, size=10**6), "group": rng.integers(1000, size=10**6)}
priors = {"shared": {"p": "Beta(1, 1)"}, "separate": {"p": "Beta(1, 1, by=group)"}}
"""
CALLS = {
    "Closed form, a million rows in 1,000 groups": (
        MANY_ROWS,
        'bfb.compare(bfb.Spec(data, {"y": "Bernoulli(p)"}, priors))',
    ),
    **{
        f"rates300, JAX's disk cache {state}": (CACHED, "bfb.evidence(model, **quiet)") for state in ("empty", "filled")
    },
    **{
        f"`posterior=`, {name}": (fitted(name, "numpyro"), "bfb.evidence(model, posterior=draws, **quiet)")
        for name in ("sleep", "counties", "rates300")
    },
    **{
        f"`savage_dickey`, sleep, {backend}": (
            fitted("sleep", backend),
            'bfb.savage_dickey(draws, "effect", model=model, **quiet)',
        )
        for backend in ("numpyro", "pymc")
    },
    '`method="ais"`, sleep': (
        'model = PROBLEMS["sleep"]().build("numpyro")',
        'bfb.evidence(model, method="ais", **quiet)',
    ),
    "A Python likelihood, 2 parameters": (SLOW_PATH, 'bfb.evidence(model, potentials={"fit": "likelihood"}, **quiet)'),
    "`sensitivity`, t-test, 30 points": (
        'spec = bfb.load("models/t_test_paired.toml"); import numpyro',
        "bfb.sensitivity(spec, **quiet)",
    ),
    "`compare`, the same t-test": (
        'spec = bfb.load("models/t_test_paired.toml"); import numpyro',
        "bfb.compare(spec, **quiet)",
    ),
    "`simulate`, 1,000 data sets": (
        'spec = bfb.load("models/helping.toml")',
        'bfb.simulate(spec, backend="numpyro", **quiet)',
    ),
}


def main():
    for command in COMMANDS:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "bfbridge", *command.split()], check=True, capture_output=True)
        print(f"| `bfbridge {command}` | {time.perf_counter() - start:.1f} s |", flush=True)
    for label, (setup, call) in CALLS.items():
        timed = (
            f"for which in 'first', 'later':\n    start = time.perf_counter(); {call}; print(which, "
            f"f'{{time.perf_counter() - start:.2f}} s', end='; ')"
        )
        printed = subprocess.run(
            [sys.executable, "-c", f"{SETUP}{setup}\n{timed}"], check=True, capture_output=True, text=True
        ).stdout
        print(f"| {label} | {printed.rstrip('; ')} |", flush=True)


if __name__ == "__main__":
    main()
