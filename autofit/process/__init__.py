"""The child processes that keep torch out of the caller."""
