"""Infers a model's valid inputs from one example, and draws more."""
