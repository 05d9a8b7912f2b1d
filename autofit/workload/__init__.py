"""What is trained: the model, its task and the user's data."""
