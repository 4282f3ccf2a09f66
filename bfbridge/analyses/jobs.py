"""Runs independent jobs here or on any Executor, so that one failure loses no other result."""

import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeVar

import cloudpickle
from tqdm.auto import tqdm

from bfbridge.errors import ModelError

T = TypeVar("T")
# NumPyro's handlers and PyTensor's functions keep state that threads would share.
_one_at_a_time = threading.RLock()


@dataclass(frozen=True)
class Failure:
    """What stands in for the result of a job that raised an exception, or whose worker was lost."""

    reason: str


def attempt(function: Callable[..., T], *arguments: Any) -> T | Failure:
    try:
        return function(*arguments)
    except Exception as error:
        return Failure(str(error) if isinstance(error, ModelError) else f"{type(error).__name__}: {error}")


# A worker keeps the function between jobs, and with it whatever that has traced.
_loaded = lru_cache(maxsize=4)(cloudpickle.loads)


def _work(function: bytes, item: bytes) -> Any:
    with _one_at_a_time:
        return attempt(_loaded(function), cloudpickle.loads(item))


def _submit(executor: Executor, function: bytes, item: Any) -> Future:
    try:
        return executor.submit(_work, function, cloudpickle.dumps(item))
    except BrokenExecutor as error:  # An earlier job has killed its worker.
        lost: Future = Future()
        lost.set_exception(error)
        return lost


def run(
    function: Callable[[Any], T], items: Sequence[Any], executor: Executor | None, progressbar: bool
) -> list[T | Failure]:
    """`function(item)` for each item, in order. Items carry their own seeds, so the executor changes no result."""
    progress = partial(tqdm, desc="bfbridge", unit="job", delay=1.0, leave=False, disable=not progressbar)
    if executor is None:
        return [attempt(function, item) for item in progress(items)]
    context = getattr(executor, "_mp_context", None)
    if context and context.get_start_method() == "fork" and "jax" in sys.modules:
        raise ModelError(
            "This executor forks its workers, which can hang once JAX is loaded. Make it with "
            "mp_context=multiprocessing.get_context('spawn')."
        )
    if isinstance(payload := attempt(cloudpickle.dumps, function), Failure):
        raise ModelError(f"The models cannot be sent to workers ({payload.reason}). Leave out executor=.")
    futures: list[Future] = []
    try:
        futures.extend(_submit(executor, payload, item) for item in items)
        return [attempt(future.result) for future in progress(futures)]
    finally:
        for future in futures:
            future.cancel()
