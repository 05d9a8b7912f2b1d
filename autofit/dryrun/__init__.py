"""Predict memory and speed by running the model's code on tensors that hold no data."""
