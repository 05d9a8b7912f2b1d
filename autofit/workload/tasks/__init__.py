"""One small module per task."""
