"""Numba kernels for sweeps over a finite MDP."""
