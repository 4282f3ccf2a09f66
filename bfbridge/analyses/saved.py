"""Opens saved results."""

import os

from bfbridge import storage
from bfbridge.analyses.comparison import Comparison
from bfbridge.fingerprint import Fingerprint
from bfbridge.results import BayesFactor, Evidence


def load_result(path: str | os.PathLike) -> Evidence | BayesFactor | Comparison:
    """What a result's `save` wrote. A loaded Evidence can be compared like a fresh one, but it has no draws."""
    return storage.read(path, {kind.__name__: kind for kind in (Evidence, BayesFactor, Comparison, Fingerprint)})
