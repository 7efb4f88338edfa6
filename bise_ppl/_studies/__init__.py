"""Sensitivity studies of a run, and calls that answer a question from a finished sweep."""
