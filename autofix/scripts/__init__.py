"""Runs a user's script once, and repairs the model at each of its export calls."""
