"""Losses built from other losses, evaluated in this process or on Dask workers."""
