"""What the job runs on: known cards, this machine, and the budget that follows."""
