"""autofit's own Trainer, for a model's name or an nn.Module."""
