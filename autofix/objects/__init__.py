"""Objects in inputs and results, as pytree nodes."""
