"""Lists that exported control flow fills."""
