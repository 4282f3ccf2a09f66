"""How much work an estimate may take, with its progress bar."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController
from tqdm.auto import tqdm

from bfbridge.messages import above_tol

T = TypeVar("T")
_WORK_LIMIT_SECONDS = 150.0
_SECONDS_WORTH_THREADS = 0.02


class Budget:
    """Work is counted in predicted seconds, so that a seed fixes the result. Only `max_seconds` reads a clock."""

    def __init__(self, tol: float, max_seconds: float | None = None, polish: bool = True) -> None:
        self.tol = tol
        self.polish = polish  # whether to go on below `tol` while that is cheap
        self._started, self._max_seconds = time.monotonic(), max_seconds
        self._begun: float | None = None
        self._nanoseconds = 0
        self._cancelled = False
        self._lock = threading.Lock()
        self._bar: Any = None

    @property
    def spent(self) -> float:
        return self._nanoseconds * 1e-9

    def spend(self, seconds: float, evaluations: int = 0) -> None:
        if self._cancelled:
            raise KeyboardInterrupt
        with self._lock:
            if self._begun is None and self._nanoseconds:
                self._begun = time.monotonic()
            self._nanoseconds += int(seconds * 1e9)
            if self._bar is not None:
                self._bar.update(evaluations)

    def out_of_time(self, share: float = 1.0) -> bool:
        """Whether this share has gone of the time that was left after the first compilation."""
        if self._max_seconds is None:
            return False
        begun = self._begun or self._started
        return time.monotonic() > begun + share * (self._started + self._max_seconds - begun)

    def allows(self, seconds: float, particle_seconds: float) -> bool:
        """Whether more work fits. A costly model gets a larger limit, and `max_seconds` replaces it."""
        if self._max_seconds is not None:
            return not self.out_of_time()
        return self.spent + seconds <= max(_WORK_LIMIT_SECONDS, 1e5 * particle_seconds)

    def shortfall(self, error: float) -> list[str]:
        return above_tol(error, self.tol)

    def stage(self, text: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)

    @contextmanager
    def running(self, title: str, progressbar: bool) -> Iterator[None]:
        # Idle BLAS threads spin, and would take the cores from JAX.
        style = "{desc}: {n_fmt} evaluations [{elapsed}{postfix}]"
        interval = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 3.0  # A log file keeps every update.
        bar = tqdm(
            mininterval=interval,
            desc=title,
            unit_scale=True,
            bar_format=style,
            delay=1.0,
            leave=False,
            disable=not progressbar,
        )
        with bar as self._bar, _thread_pools().limit(limits=1, user_api="blas"), np.errstate(all="ignore"):
            yield

    def map(self, function: Callable[[Any], T], items: Iterable[Any], seconds: float) -> list[T]:
        """Run independent jobs that take about `seconds` in all, on several cores if that is worth it."""
        if seconds < _SECONDS_WORTH_THREADS:
            return list(map(function, items))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "bfbridge") as pool:
            try:
                return list(pool.map(np.errstate(all="ignore")(function), items))
            except BaseException:  # Ctrl-C, or one job's failure, stops the other jobs at their next step.
                self._cancelled = True
                raise


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
