"""Change a Trainer's micro-batch, and keep its gradient."""
