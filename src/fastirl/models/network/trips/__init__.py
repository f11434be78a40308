"""Observed trips as edges, and the routes through their gaps."""
