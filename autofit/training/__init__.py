"""A Setup turned into a real Trainer. Trials and exports both train through this package."""
