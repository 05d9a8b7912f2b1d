"""What a run leaves, and the memory and the time that can be read from it."""
