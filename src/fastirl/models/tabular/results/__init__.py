"""Predictions and counterfactual changes of tabular models."""
