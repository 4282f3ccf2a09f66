"""Accuracy and speed of bfbridge and its peers, on problems with known answers."""
