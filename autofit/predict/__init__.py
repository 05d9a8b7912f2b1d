"""Dry runs: autofit's own Trainer on fake tensors, in a helper process."""
