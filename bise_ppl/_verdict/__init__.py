"""Whether a weighted sample can be trusted: the rules, and the probe."""
