"""The routes from runs to a weighted sample for a target. Also refits, and the choice of where to refit."""
