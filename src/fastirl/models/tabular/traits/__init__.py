"""Tabular models whose rewards depend on traits, which are constant within an episode."""
