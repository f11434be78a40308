"""Kernel compilation, SIMD primitives and linear algebra."""
