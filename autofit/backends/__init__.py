"""Where a program runs: the CPU, a card, a virtual card or fake tensors."""
