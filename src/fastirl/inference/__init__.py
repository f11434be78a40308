"""Statistics of an estimate: covariance, identification, hypothesis tests and bounds."""
