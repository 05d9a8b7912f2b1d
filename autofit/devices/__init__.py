"""The CPU, a card, a virtual card and fake tensors."""
