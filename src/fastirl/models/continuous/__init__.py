"""Continuous states with a simulator, solved on a mesh."""
