"""Turns a failed export or a wrong program into a blocker with a source position."""
