"""Sizes that Python pins, and facts about sizes that torch cannot derive."""
