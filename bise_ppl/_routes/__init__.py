"""The ways from runs to a weighted sample for a target."""
