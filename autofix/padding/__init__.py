"""`sizes="padded"`: a pass over the exported graph that leaves no size depending on data."""
