"""Plots and the HTML report. No statistics."""
