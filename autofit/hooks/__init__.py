"""Get autofit's code into another Python as it starts, and into its libraries as they are imported."""
