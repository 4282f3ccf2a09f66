"""Analyses built on evidences: comparisons, Savage-Dickey ratios, cross-checks and curves."""
