"""Python's integers, which have no limit, beside a tensor's."""
