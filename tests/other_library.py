"""Helpers that models in the tests call from another file."""

from torch.nn.utils import rnn

FILL = -1.5


def padded(pieces, fill=0.5):
    return rnn.pad_sequence(pieces, True, fill)


def padded_with_own_fill(pieces):
    return rnn.pad_sequence(pieces, True, FILL)
