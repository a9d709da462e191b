"""Calls a model safely, keeps the original's results on the drawn inputs, and compares results."""
