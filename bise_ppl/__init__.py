"""Reweight finished NumPyro runs to a changed model, instead of refitting."""
