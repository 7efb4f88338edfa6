"""The only code that knows NumPyro's traces."""
