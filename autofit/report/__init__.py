"""Results for people: terminal, HTML, CSV and plots."""
