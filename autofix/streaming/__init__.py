"""Models that keep state between calls."""
