"""All that touches JAX's internals: traced functions, their fingerprints and their compiled code."""
