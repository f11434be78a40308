"""Deterministic dynamics, represented by trajectories drawn from a reference policy."""
