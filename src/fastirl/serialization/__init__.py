"""The saved-fit file format."""
