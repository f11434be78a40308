"""Scores of groups of decisions, for standard errors."""
