"""A result of `robustness` in words and tables."""
