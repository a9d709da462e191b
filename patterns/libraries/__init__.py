"""Calls that export cannot follow: numpy, recurrent layers, autograd, TorchScript and others."""
