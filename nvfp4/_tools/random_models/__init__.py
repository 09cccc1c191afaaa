"""Models with random weights."""
