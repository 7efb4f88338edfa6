"""The only code that builds labels: arrays in, xarray out."""
