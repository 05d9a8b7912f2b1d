"""What trains. Dry runs, trials and exports all train through this package."""
