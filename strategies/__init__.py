"""The built-in strategies, one technique per file. The core finds them by entry point."""
