"""Load a transformers model as a Setup describes it."""
