"""The report as data, and as text, a page or a code review."""
