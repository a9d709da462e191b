"""Loops that become a `scan`."""
