"""The ways from runs to a weighted sample for a target, and refits with where to place them."""
