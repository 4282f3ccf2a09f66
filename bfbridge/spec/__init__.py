"""Declarative specs: state hypotheses once, then compile them to PyMC or NumPyro or solve them exactly."""

from bfbridge.spec.closed_forms import ClosedForm
from bfbridge.spec.files import library, load
from bfbridge.spec.hypothesis import Hypothesis, Split
from bfbridge.spec.spec import Spec

__all__ = ["ClosedForm", "Hypothesis", "Spec", "Split", "library", "load"]
