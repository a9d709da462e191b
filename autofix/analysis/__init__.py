"""Static analyses that patterns share."""
