"""Runs, pools and results as netCDF files, which hold data and never code."""
