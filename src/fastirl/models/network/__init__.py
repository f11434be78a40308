"""Route choice on a road network: recursive logit."""
