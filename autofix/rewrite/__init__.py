"""The pattern interface, and edits to source text."""
