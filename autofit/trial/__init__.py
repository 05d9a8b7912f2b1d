"""Real training runs in a child process, held to both budgets."""
