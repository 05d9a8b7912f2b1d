"""Memory and speed from a dry run's trace."""
