"""Whether a run has converged, and whether its draws are its model's."""
