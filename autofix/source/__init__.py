"""Source files, the functions in them, and the set of patched texts."""
