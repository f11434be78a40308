"""The top-level functions and result classes."""
