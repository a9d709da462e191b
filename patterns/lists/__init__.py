"""Lists that exported control flow fills, or that a traced value picks from."""
