"""Bayes factors with honest error bars for PyMC and NumPyro models.

Names load on first use, so that importing the package loads no PPL.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bfbridge.analyses.agreement import CrossCheck
    from bfbridge.analyses.averaging import average, inclusion
    from bfbridge.analyses.comparing import bayes_factor, compare
    from bfbridge.analyses.comparison import Comparison
    from bfbridge.analyses.cross_check import cross_check
    from bfbridge.analyses.groups import compare_groups
    from bfbridge.analyses.nesting.point_null import savage_dickey
    from bfbridge.analyses.nesting.region_null import hypothesis
    from bfbridge.analyses.nesting.table import savage_dickey_table
    from bfbridge.analyses.occam import explain
    from bfbridge.analyses.saved import load_result
    from bfbridge.analyses.sensitivity import sensitivity
    from bfbridge.analyses.sequential import sequential
    from bfbridge.analyses.simulating import simulate
    from bfbridge.api import evidence
    from bfbridge.errors import ModelError, NotApplicable
    from bfbridge.methods import AIS, SMC, Auto, Forward, Nested, PyMCSMC
    from bfbridge.report.document import write_report
    from bfbridge.report.ordinates import plot_savage_dickey
    from bfbridge.report.plots import plot
    from bfbridge.results import BayesFactor, Evidence
    from bfbridge.spec import Hypothesis, Spec, load

_HOMES = {
    "analyses.comparison": ("Comparison",),
    "analyses.comparing": ("bayes_factor", "compare"),
    "analyses.agreement": ("CrossCheck",),
    "analyses.cross_check": ("cross_check",),
    "analyses.nesting.point_null": ("savage_dickey",),
    "analyses.nesting.region_null": ("hypothesis",),
    "analyses.nesting.table": ("savage_dickey_table",),
    "analyses.occam": ("explain",),
    "analyses.saved": ("load_result",),
    "analyses.averaging": ("average", "inclusion"),
    "analyses.groups": ("compare_groups",),
    "analyses.sensitivity": ("sensitivity",),
    "analyses.sequential": ("sequential",),
    "analyses.simulating": ("simulate",),
    "api": ("evidence",),
    "errors": ("ModelError", "NotApplicable"),
    "methods": ("AIS", "SMC", "Auto", "Forward", "Nested", "PyMCSMC"),
    "report.document": ("write_report",),
    "report.ordinates": ("plot_savage_dickey",),
    "report.plots": ("plot",),
    "results": ("BayesFactor", "Evidence"),
    "spec": ("Hypothesis", "Spec", "load"),
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("bfbridge")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'bfbridge' has no attribute {name!r}")
    return getattr(import_module(f"bfbridge.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
