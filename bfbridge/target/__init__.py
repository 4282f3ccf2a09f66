"""The seam between backends and estimators: a model as functions of a flat position."""

from bfbridge.target.density import Target
from bfbridge.target.model import Array, Bijection, Choose, Model, Observed, Site, Terms, Values

__all__ = ["Array", "Bijection", "Choose", "Model", "Observed", "Site", "Target", "Terms", "Values"]
