"""Runs of one model, pooled."""
