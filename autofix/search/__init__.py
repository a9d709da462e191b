"""Drives a job: tries fixes, examines each attempt, and decides the verdict."""
