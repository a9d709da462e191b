"""Loops whose trip count follows the input."""
