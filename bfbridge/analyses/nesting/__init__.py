"""Bayes factors for hypotheses that are nested in one fitted model: a point, an interval or an order."""

from bfbridge.analyses.nesting.point_null import savage_dickey

__all__ = ["savage_dickey"]
