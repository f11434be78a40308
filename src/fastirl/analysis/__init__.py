"""Functions of a `FitState`: predictions, counterfactuals, diagnostics and summaries."""
