"""Runs: where their draws come from, whether they can be trusted, and their pools."""
