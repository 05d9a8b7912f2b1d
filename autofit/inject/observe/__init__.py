"""Take training through a trial's phases, and report its peaks, its speed and what it is like."""
