"""Finite mixtures of latent types, over any family with a likelihood."""
