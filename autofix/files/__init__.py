"""Writes patched files and checks them as written."""
