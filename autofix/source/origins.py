"""The source map of an edit: for each line of the new text, the line of the old text that it stands for."""

from __future__ import annotations

import bisect
import difflib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from autofix.source.files import SourceFile

Splice = tuple[int, int, str]
"""Two indices into the old text, and what replaces the text between them."""


@dataclass(frozen=True)
class _Piece:
    """A stretch of the new text, and the stretch of the old one that it repeats or replaces."""

    text: str
    start: int
    end: int
    is_new: bool


def apply_splices(source: SourceFile, splices: Sequence[Splice]) -> tuple[SourceFile, list[int]]:
    """Return the edited file, and for each of its lines a line number in `source`.

    A line that starts outside every splice keeps its own. One that a splice copied or adapted from the replaced code
    gets the line that it came from. Any other is generated, and gets the first line of the code that it replaces.
    """
    pieces = list(_pieces(source, splices))
    edited = replace(source, text="".join(piece.text for piece in pieces))
    starts = [0]
    for piece in pieces:
        starts.append(starts[-1] + len(piece.text))

    origins: list[int] = []
    new: dict[_Piece, dict[int, str]] = {}
    position = 0
    for index, line in enumerate(edited.lines):
        first = position + (len(line) - len(line.lstrip()) if line.strip() else 0)
        piece = pieces[number := bisect.bisect(starts, first) - 1]
        if piece.is_new and line.strip():
            new.setdefault(piece, {})[index] = line.strip()
        origins.append(_anchor(source, piece) if piece.is_new else source.line_at(piece.start + first - starts[number]))
        position += len(line)

    # An edit may take statements out at one place and put them in at another.
    moved = {n: text for piece in pieces if piece.is_new for n, text in _replaced(source, piece).items()}
    for piece, lines in new.items():
        for index, number in _copies(lines, _replaced(source, piece), moved):
            origins[index] = number
    return edited, origins


def _pieces(source: SourceFile, splices: Sequence[Splice]) -> Iterator[_Piece]:
    position = 0
    for start, end, text in sorted(splices, key=lambda splice: (splice[0], splice[1] > splice[0], -splice[1])):
        if start >= position:  # an outer splice covers the ones inside it
            yield _Piece(source.text[position:start], position, start, False)
            yield _Piece(text, start, end, True)
            position = end
    yield _Piece(source.text[position:], position, len(source.text), False)


def _anchor(source: SourceFile, piece: _Piece) -> int:
    """Return the line of the code at which a splice stands. New code goes above the comments that introduce it."""
    line = source.line_at(piece.start)
    while line < len(source.lines) and source.lines[line - 1].strip()[:1] in ("", "#"):
        line += 1
    return line


def _replaced(source: SourceFile, piece: _Piece) -> dict[int, str]:
    lines = range(source.line_at(piece.start), source.line_at(piece.end - 1) + 1) if piece.end > piece.start else ()
    return {number: text for number in lines if (text := source.lines[number - 1].strip())}


def _copies(new: dict[int, str], replaced: dict[int, str], moved: dict[int, str]) -> Iterator[tuple[int, int]]:
    """Pair new lines with old ones: first equal lines, and then adapted ones with what is left over."""
    unused, adapted = dict(replaced), dict(new)
    for pairs in (*_equal_runs(new, replaced), *_equal_runs(new, moved)):
        # Of two equal lines, the second copy belongs to the one that has none yet.
        for may_repeat in (False, True):
            for index, number in pairs:
                if index in adapted and (may_repeat or number in unused):
                    del adapted[index]
                    unused.pop(number, None)
                    yield index, number
    for number, old in unused.items():
        if close := difflib.get_close_matches(old, list(adapted.values()), n=1):
            index = next(index for index, text in adapted.items() if text == close[0])
            del adapted[index]
            yield index, number


def _equal_runs(new: dict[int, str], old: dict[int, str]) -> list[list[tuple[int, int]]]:
    """Return the pairs of equal lines, grouped by how many equal lines in a row they are part of, most first."""
    indices, numbers = list(new), list(old)
    places: dict[str, list[int]] = defaultdict(list)
    for place, text in enumerate(old.values()):
        places[text].append(place)
    equal = {(at, place) for at, text in enumerate(new.values()) for place in places[text]}
    by_length: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for at, place in sorted(equal):
        if (at - 1, place - 1) not in equal:
            length = next(n for n in itertools.count(1) if (at + n, place + n) not in equal)
            by_length[length] += zip(indices[at : at + length], numbers[place : place + length])
    return [by_length[length] for length in sorted(by_length, reverse=True)]
