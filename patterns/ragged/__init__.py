"""Python lists whose length or item sizes follow the input."""
