"""The report, and its text form."""
