"""Turn the rows of a user's data into a task's samples, and measure them."""
