"""Bayes factors with honest error bars for PyMC and NumPyro models."""
