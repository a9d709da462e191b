"""The autofix command."""
