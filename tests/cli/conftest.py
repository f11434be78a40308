"""Every command test runs in a temporary directory that contains the input tables."""

from commands import input_directory  # noqa: F401
