"""Plain recursive logit on a graph of states, with one factorization for all destinations."""
