"""The folder that a result is stored in."""
