"""One loop on an Optuna study: rank the recipes, run the best that is untried, and check the winner."""
