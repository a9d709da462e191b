"""Calls that export cannot follow with dynamic sizes: numpy and recurrent layers."""
