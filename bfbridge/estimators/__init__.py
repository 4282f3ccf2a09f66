"""Estimators of the evidence, one file for each method. They see only a Target."""
