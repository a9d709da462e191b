"""Refinements of dynamic_shapes that the model itself forces."""
