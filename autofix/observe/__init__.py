"""Facts about a model's code, recorded from eager runs."""
