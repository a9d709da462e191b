"""torch's own operators, where they pin a size or must know it."""
