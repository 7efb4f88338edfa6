"""Where draws come from. Each adapter turns one source into the parts of a run."""
