"""Runs a folder of failing models as a regression corpus."""
