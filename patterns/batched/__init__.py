"""Loops whose iterations all run at once."""
