"""Solvers for finite MDPs, shared by the tabular and continuous families."""
