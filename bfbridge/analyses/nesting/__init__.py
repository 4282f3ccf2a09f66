"""Bayes factors for hypotheses that are nested in one fitted model: a point, an interval or an order."""
