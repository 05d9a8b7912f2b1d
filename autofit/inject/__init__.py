"""What runs in every training process: it applies a Setup, and observes. It needs no library of autofit's."""
