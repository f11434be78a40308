"""A damped Newton minimizer for any `Loss`, with dense and matrix-free step solvers."""
