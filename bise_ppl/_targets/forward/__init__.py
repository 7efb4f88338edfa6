"""Predictions: a target's model, run forward from each of its draws."""
