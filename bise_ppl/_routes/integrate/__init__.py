"""Integrating out the latent values that lose all their data, such as the effect of a group left out."""
