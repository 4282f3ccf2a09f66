"""Reruns the comparison: python -m benchmarks [PROBLEM ...] [--seeds 25] [--seconds 35] [--only TOOL ...]

Each row runs alone in a fresh process. Rows are kept in results.json, and `python -m benchmarks.summary` turns
them into the tables and the plot of the docs.
"""

import argparse
import importlib
import json
import multiprocessing
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import common, hard
from benchmarks.problem import PROBLEMS

RESULTS = Path(__file__).with_name("results.json")
PEERS = ("bridge", "pymc_smc", "dynesty")
# dynesty needs each prior's inverse CDF, and is slow past a few parameters.
FOR_DYNESTY = ("helping", "assistants", "sleep", "mixture", "schools", "funnel")
SECOND_OPINIONS = {"smc": (*FOR_DYNESTY, "unscaled", "logistic"), "nested": FOR_DYNESTY}


def measure(name, tool, seeds, seconds):
    """Runs until the seeds or the seconds are used up. Imports are not timed."""
    import jax

    import bfbridge

    warnings.simplefilter("ignore")
    for library in ("arviz", "blackjax"):
        importlib.import_module(library)
    name, _, size = name.partition(":")
    problem, runs = PROBLEMS[name](int(size)) if size else PROBLEMS[name](), []
    if tool in PEERS:
        jax.config.update("jax_enable_x64", True)
        peer = getattr(importlib.import_module("benchmarks.peers"), tool)(problem)
    else:
        model, method = (
            problem.build(tool if tool in ("pymc", "numpyro") else "numpyro"),
            tool if tool in SECOND_OPINIONS else "auto",
        )
    # The two backends would give the same value for the same seed.
    for seed in range(1000 * (tool == "pymc"), 1000 * (tool == "pymc") + seeds):
        start = time.perf_counter()
        if tool in PEERS:
            value, error, reliable = float(peer(seed)), None, None
        else:
            found = bfbridge.evidence(
                model, method=method, random_seed=seed, progressbar=False, tol=0.01 if method == "auto" else 0.02
            )
            value, error, reliable = found.log_evidence, found.error, found.reliable
        runs.append({"seconds": time.perf_counter() - start, "miss": value, "error": error, "reliable": reliable})
        if len(runs) >= 3 and sum(run["seconds"] for run in runs[1:]) > seconds:
            break
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"megabytes": megabytes, "runs": [run | {"miss": run["miss"] - problem.truth} for run in runs]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    growth = ["rows:10000", "rows:100000", "rows:1000000", "groups3000"]
    parser.add_argument("problems", nargs="*", default=[*common.COMMON, *hard.HARD, *growth])
    parser.add_argument("--only", nargs="+", default=["numpyro", "pymc", *PEERS, *SECOND_OPINIONS], metavar="TOOL")
    parser.add_argument("--seeds", type=int, default=25)
    parser.add_argument(
        "--seconds",
        type=float,
        default=35,
        help="stop a row once its later calls have taken this long (3 runs at least)",
    )
    arguments = parser.parse_args()
    for name in arguments.problems:
        for tool in arguments.only:
            takes = {
                "pymc": common.COMMON,
                "dynesty": FOR_DYNESTY,
                "bridge": set(common.COMMON) - {"changepoint"},
                "pymc_smc": common.COMMON,
                **SECOND_OPINIONS,
            }
            if name not in takes.get(tool, [name]):
                continue
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                row = process.submit(
                    importlib.import_module("benchmarks.__main__").measure,
                    name,
                    tool,
                    arguments.seeds,
                    arguments.seconds,
                ).result()
            results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
            results.setdefault(name, {})[tool] = row
            RESULTS.write_text(json.dumps(results))
            print(name, tool, *(f"{run['seconds']:.2f}s {run['miss']:+.4f}" for run in row["runs"][:3]), flush=True)


if __name__ == "__main__":
    main()
