"""The fuzzer that compares a repair with the original."""
