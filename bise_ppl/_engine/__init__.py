"""One request: its budget, the ladder of routes, and the findings. Also its folds, evidence or exploring."""
