"""From a `Problem` to an `Estimate` with a status."""
