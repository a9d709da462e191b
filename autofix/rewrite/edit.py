"""One pattern's change to one file."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field

from autofix.inputs.shapes import Refinement
from autofix.rewrite.pattern import EXPORTING
from autofix.source import layout
from autofix.source.files import SourceFile
from autofix.source.patchset import PatchSet


@dataclass
class Edit:
    """New code is written at column 0 with four spaces, and takes on the file's own style."""

    source: SourceFile
    summary: str
    helpers: Mapping[str, str] = field(default_factory=dict)
    needs: Set[str] = frozenset()
    """The optional features of the helpers that the new code relies on."""
    watched: list[ast.expr | ast.stmt] = field(default_factory=list)
    """The tests and loops that it rewrites. The repair is unproven until inputs have exercised them."""
    may_be_one_sided: bool = False
    """Whether one outcome of each watched test is enough, as sizes may allow no other."""
    predicates: dict[ast.AST, str] = field(default_factory=dict)
    """For a watched test, the code that a branch operator takes in its place."""
    enforced: list[ast.stmt] = field(default_factory=list)
    """The `raise` and `assert` statements that the exported program takes over."""
    untaken: list[int] = field(default_factory=list)
    """The lines that the program runs even where the original skips them."""
    assumptions: list[str] = field(default_factory=list)
    """What the original did not enforce, and the program checks at run time."""
    excludes_nan: bool = False
    """Whether one of the assumptions is that some floats hold no NaN, so that the program may raise on such inputs."""
    doubts: list[str] = field(default_factory=list)
    """What only samples have shown. Any of these makes the verdict `inconclusive`."""
    notes: list[str] = field(default_factory=list)
    refinement: Refinement | None = None
    still_blocked: str = ""
    """For a fix that only prepares another: the code of an expression that is sure to block. It saves an export."""
    tracing_test: str = EXPORTING
    """What the target has in place of `torch.compiler.is_exporting()`."""
    in_eval_mode: str = ""
    """The variable of a module, if the code for export is right only while all its layers are in eval mode."""
    sides: dict[ast.AST, str] = field(default_factory=dict)
    """For a watched test, the name of the function that its true branch became."""
    checked_by: Mapping[str, str] = field(default_factory=dict)
    """Facts that become assumptions once the new code calls the helper that checks them, each with that helper."""
    _splices: list[tuple[int, int, str]] = field(default_factory=list)

    def _add(self, splice: tuple[int, int, str]) -> None:
        self._splices.append(splice)
        checked = (fact for fact, helper in self.checked_by.items() if f"{helper}(" in splice[2])
        self.assumptions += [fact for fact in checked if fact not in self.assumptions]

    def replace(self, node: ast.expr, code: str) -> Edit:
        indent = self.source.newline + self.source.indent_of(node.lineno)
        text = code if '"""' in code or "'''" in code else indent.join(code.splitlines())
        self._add((*self.source.span(node), text))
        return self

    def replace_all(self, new: Mapping[ast.AST, str]) -> Edit:
        """Replace expressions and statements. Where one holds another, the outer one counts."""
        for node, code in new.items():
            assert isinstance(node, ast.stmt | ast.expr)
            self.replace_statements(node, node, code) if isinstance(node, ast.stmt) else self.replace(node, code)
        return self

    def insert_at(self, node: ast.expr, code: str) -> Edit:
        """Put text directly before an expression."""
        return self.insert_text(self.source.span(node)[0], code)

    def insert_behind(self, node: ast.expr, code: str) -> Edit:
        return self.insert_text(self.source.span(node)[1], code)

    def insert_text(self, index: int, code: str) -> Edit:
        self._add((index, index, code))
        return self

    def replace_statements(self, first: ast.stmt, last: ast.stmt, code: str) -> Edit:
        self._add(layout.statement_replacement(self.source, first, last, code))
        return self

    def remove(self, statement: ast.stmt) -> Edit:
        return self.replace_statements(statement, statement, "")

    def remove_line(self, node: ast.expr) -> Edit:
        """Remove the lines of an expression that stands alone on them, as a decorator does."""
        self._add((self.source.offset(node.lineno, 0), self.source.offset((node.end_lineno or 0) + 1, 0), ""))
        return self

    def insert_before(self, statement: ast.stmt, code: str) -> Edit:
        if code:
            indent = self._own_indent(statement)
            text = layout.restyle(code, indent, layout.indent_step(self.source), self.source.newline)
            line_start = self.source.offset(statement.lineno, 0) - self._comment_length(statement)
            self._add((line_start, line_start, text + self.source.newline))
        return self

    def _own_indent(self, statement: ast.stmt) -> str:
        start = self.source.span(statement)[0]
        if self.source.text[self.source.offset(statement.lineno, 0) : start].strip() or self._is_elif(statement):
            raise SyntaxError("the statement shares its line with another")
        return self.source.indent_of(statement.lineno)

    def _is_elif(self, statement: ast.stmt) -> bool:
        return isinstance(statement, ast.If) and self.source.text.startswith("elif", self.source.span(statement)[0])

    def _comment_length(self, statement: ast.stmt) -> int:
        """New code goes above the comment that introduces a statement."""
        length, line = 0, statement.lineno - 1
        while line > 0 and self.source.lines[line - 1].startswith(self.source.indent_of(statement.lineno) + "#"):
            length, line = length + len(self.source.lines[line - 1]), line - 1
        return length

    def insert_after(self, statement: ast.stmt, code: str) -> Edit:
        end, indent = layout.statement_span(self.source, statement)[1], self._own_indent(statement)
        if re.match(r"[ \t]*;", self.source.text[end:]):
            raise SyntaxError("the statement shares its line with another")
        text = layout.restyle(code, indent, layout.indent_step(self.source), self.source.newline)
        self._add((end, end, self.source.newline + text))
        return self

    def _rescued_comments(self) -> Iterator[tuple[int, int, str]]:
        """Put each comment that the new code lacks on a line above the statement that held it."""
        source, new, seen = self.source, "\n".join(code for _, _, code in self._splices), Counter[str]()
        for start, end, _ in sorted(self._splices, key=lambda splice: (splice[0], -splice[1])):
            for index, text in source.comments(start, end):
                is_first = not any(
                    low <= index < high and (low, -high) < (start, -end) for low, high, _ in self._splices
                )
                seen[text] += is_first
                if is_first and seen[text] > new.count(text):
                    statements = (node for node in ast.walk(source.tree) if isinstance(node, ast.stmt))
                    holders = [
                        node for node in statements if source.offset(node.lineno, 0) <= start < source.span(node)[1]
                    ]
                    line = max(node.lineno for node in holders)
                    yield source.offset(line, 0), source.offset(line, 0), source.indent_of(line) + text + source.newline

    @property
    def new_code(self) -> str:
        return "\n".join(code for _, _, code in self._splices)

    def _with_tracing_test(self, code: str) -> str:
        if self.in_eval_mode:
            test = f"{EXPORTING} and not any([layer.training for layer in {self.in_eval_mode}.modules()])"
            code = code.replace(f"if {EXPORTING}", f"if {test}").replace(f"if not {EXPORTING}", f"if not ({test})")
        return code.replace(EXPORTING, self.tracing_test)

    def applied_to(self, patches: PatchSet) -> PatchSet:
        """Raises SyntaxError if the result is not Python."""
        if not self._splices:
            return patches
        splices = [(start, end, self._with_tracing_test(code)) for start, end, code in self._splices]
        splices[:0] = self._rescued_comments()
        uses_torch = bool(self.helpers) or any(re.search(r"\btorch\.", code) for _, _, code in self._splices)
        needs_torch = uses_torch and not _imports_torch(self.source)
        return patches.with_splices(self.source.path, splices, self.helpers, self.needs, needs_torch)


def _imports_torch(source: SourceFile) -> bool:
    imports = (node for node in source.tree.body if isinstance(node, ast.Import))
    return any(alias.name.partition(".")[0] == "torch" and not alias.asname for node in imports for alias in node.names)
