"""Building tabular models from tables, rules, episodes and other libraries."""
