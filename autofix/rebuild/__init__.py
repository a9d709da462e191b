"""Builds a live module from patched source without touching the original."""
