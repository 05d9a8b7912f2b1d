"""Fake tensors that follow CUDA's rules, and the trace of what they allocate."""
