"""The losses of a network: likelihoods of trips, starts and shards."""
