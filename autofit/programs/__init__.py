"""The kinds of program that can be fitted: a model by name, an nn.Module, a Trainer and a command."""
