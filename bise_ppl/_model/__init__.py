"""Traces a NumPyro model into a graph of log-density terms, and describes its sites and their supports."""
