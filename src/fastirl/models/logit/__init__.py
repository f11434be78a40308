"""The static case: one choice among the alternatives of each case."""
