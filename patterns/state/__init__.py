"""State that a model keeps on itself, and output that it makes on the side."""
