"""Linear dynamics with quadratic features, solved exactly."""
