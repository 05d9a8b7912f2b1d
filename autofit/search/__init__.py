"""Choose among recipes: plan on dry runs, decide on trials, explain the outcome."""
