"""Covariates, link size, scales and the discount, with one factorization for each lane."""
