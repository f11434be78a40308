"""The losses of tabular models: episode indexing, sufficient statistics and rank analysis."""
