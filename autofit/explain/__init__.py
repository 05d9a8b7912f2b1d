"""Say where a recipe's memory goes, what would change that, and what to do when nothing fits."""
