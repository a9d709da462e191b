"""The pattern catalog: one folder for each family, one file for each pattern."""
