"""Moves code between indentation levels and file styles. libcst keeps comments and multi-line strings intact."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Mapping, Sequence

import libcst as cst

from autofix.source.files import SourceFile

LINE_LENGTH = 120


class _DefaultStyle(cst.CSTTransformer):
    def leave_IndentedBlock(self, original_node: cst.IndentedBlock, updated_node: cst.IndentedBlock) -> cst.BaseSuite:
        return updated_node.with_changes(indent=None)

    def leave_Newline(self, original_node: cst.Newline, updated_node: cst.Newline) -> cst.Newline:
        return updated_node.with_changes(value=None)

    def leave_EmptyLine(self, original_node: cst.EmptyLine, updated_node: cst.EmptyLine) -> cst.EmptyLine:
        return updated_node if updated_node.comment else cst.EmptyLine(indent=False)


def restyle(code: str, indent: str = "", step: str = "    ", newline: str = "\n") -> str:
    """Statements written at column 0, moved to `indent`, with `step` for each further level."""
    parsed = cst.parse_module(code.rstrip() + "\n").visit(_DefaultStyle())
    body = list(parsed.body)
    body[0] = body[0].with_changes(leading_lines=[*parsed.header, *body[0].leading_lines])
    style = cst.Module(body=[], default_indent=step, default_newline=newline)
    if not indent:
        return style.with_changes(body=body, footer=parsed.footer).code.rstrip("\r\n")
    holder = cst.If(cst.Name("True"), cst.IndentedBlock(body, indent=indent, footer=parsed.footer))
    return style.with_changes(body=[holder]).code.split(newline, 1)[1].rstrip("\r\n")


def block(header: str, *parts: str, comment: str = "") -> str:
    """Return a compound statement with `parts` as its body; empty parts are left out."""
    return f"{header}:{f'  {comment}' if comment else ''}\n{restyle(lines(*parts) or 'pass', '    ')}"


def call_code(head: str, arguments: Sequence[str], column: int = 8, brackets: str = "()") -> str:
    """Return `head(arguments)`, wrapped as black would if it is too long for a line that starts at this column."""
    joined = ", ".join(arguments)
    if column + len(head) + len(joined) + 2 <= LINE_LENGTH:
        return f"{head}{brackets[0]}{joined}{brackets[1]}"
    parts = [joined] if column + 4 + len(joined) <= LINE_LENGTH else [f"{each}," for each in arguments]
    return "\n    ".join([head + brackets[0], *parts]) + f"\n{brackets[1]}"


def lines(*parts: str) -> str:
    return "\n".join(part for part in parts if part)


def indent_step(source: SourceFile) -> str:
    for function in source.functions.values():
        outer, inner = source.indent_of(function.lineno), source.indent_of(function.body[0].lineno)
        if len(inner) > len(outer):
            return inner[len(outer) :]
    return "    "


def spliced(source: SourceFile, start: int, end: int, replacements: Sequence[tuple[int, int, str]]) -> str:
    pieces, position = [], start
    for low, high, text in sorted(replacements, key=lambda item: (item[0], item[1] > item[0], -item[1])):
        if low >= position and high <= end:  # an outer replacement covers the ones inside it
            pieces += [source.text[position:low], text]
            position = high
    return "".join([*pieces, source.text[position:end]])


def expression_code(source: SourceFile, node: ast.expr, replace: Mapping[ast.expr, str]) -> str:
    text = spliced(source, *source.span(node), [(*source.span(inner), new) for inner, new in replace.items()])
    if "\n" not in text:
        return text
    if any(
        isinstance(inner, ast.Constant | ast.JoinedStr) and inner.lineno != inner.end_lineno for inner in ast.walk(node)
    ):
        return f"({text})"
    indent = source.indent_of(node.lineno)
    first, *rest = text.splitlines()
    text = "\n".join([first, *(line.removeprefix(indent) for line in rest)])
    try:
        ast.parse(text, mode="eval")
    except SyntaxError:
        return f"({text})"
    return text


def statement_span(source: SourceFile, statement: ast.stmt) -> tuple[int, int]:
    """The statement with the comment that ends its last line."""
    start, end = source.span(statement)
    line = statement.end_lineno or statement.lineno
    rest = source.text[end : source.offset(line, 0) + len(source.lines[line - 1])].rstrip("\r\n")
    return start, end + len(rest) if rest.lstrip().startswith("#") else end


def compound_end(source: SourceFile, statement: ast.stmt) -> int:
    """Return where the statement ends, with the comments that close its last block."""
    end, indent = statement_span(source, statement)[1], source.indent_of(statement.lineno)
    for number, line in enumerate(source.lines[statement.end_lineno :] if hasattr(statement, "body") else ()):
        if line.strip():
            if not line.startswith((f"{indent} ", f"{indent}\t")) or not line.lstrip().startswith("#"):
                break
            end = source.offset((statement.end_lineno or 0) + number + 1, 0) + len(line.rstrip("\r\n"))
    return end


def branch_comments(source: SourceFile, branch: ast.If) -> list[tuple[str, str]]:
    """Return for each branch the comment on its `if` or `else` line, and the comments below its last statement."""

    def on_line(start: int, end: int) -> str:
        is_trailing = (
            source.text[source.text.rfind("\n", 0, at) + 1 : at].strip() for at, _ in source.comments(start, end)
        )
        return "  ".join(text for (_, text), code in zip(source.comments(start, end), is_trailing) if code)

    def below(start: int, end: int) -> str:
        return "\n".join(text for _, text in source.comments(start, end))

    body_end, end = compound_end(source, branch.body[-1]), compound_end(source, branch)
    first = on_line(source.span(branch)[0], source.span(branch.body[0])[0])
    if not branch.orelse:
        return [(first, below(body_end, end)), ("", "")]
    other = source.span(branch.orelse[0])[0]
    keyword = re.compile(r"^[ \t]*el(se|if)\b", re.MULTILINE).search(source.text, body_end)
    middle = keyword.start() if keyword else body_end
    last = on_line(middle, other), below(compound_end(source, branch.orelse[-1]), end)
    return [(first, below(body_end, middle)), last]


def statements_code(source: SourceFile, body: Sequence[ast.stmt], replace: Mapping[ast.AST, str]) -> str:
    """Consecutive statements at column 0, with the comments above and between them."""
    if not body:
        return ""
    start, end = source.span(body[0])[0], compound_end(source, body[-1])
    indent = source.indent_of(body[0].lineno)
    replacements = []
    for node, new in replace.items():
        assert isinstance(node, ast.stmt | ast.expr)
        if isinstance(node, ast.stmt):
            replacements.append(statement_replacement(source, node, node, new or "pass"))
        else:
            replacements.append((*source.span(node), new))
    text = spliced(source, start, end, replacements)
    if text.startswith("elif") and isinstance(body[0], ast.If):
        text = text[2:]
    above = body[0].lineno - 1
    while above > 0 and source.lines[above - 1].startswith(indent + "#"):
        above -= 1
    comments = "".join(source.lines[above : body[0].lineno - 1])
    holder = cst.parse_module(f"if True:\n{comments}{indent or ' '}{text}\n").body[0]
    assert isinstance(holder, cst.If)
    inside = [
        line for line in holder.body.body if isinstance(line, cst.SimpleStatementLine | cst.BaseCompoundStatement)
    ]
    return cst.Module(body=inside).visit(_DefaultStyle()).code.strip("\r\n")


def statement_replacement(source: SourceFile, first: ast.stmt, last: ast.stmt, code: str) -> tuple[int, int, str]:
    """The splice that puts `code` where the statements from `first` to `last` stand."""
    start, end = source.span(first)[0], compound_end(source, last)
    line_start = source.offset(first.lineno, 0)
    before, indent, step = source.text[line_start:start].strip(), source.indent_of(first.lineno), indent_step(source)
    if not code:
        line_end = end + len(re.match(r"[^\r\n]*(\r\n|\r|\n)?", source.text[end:])[0])  # type: ignore[index]
        alone = not before and not source.text[end:line_end].strip()
        return (line_start, line_end, "") if alone else (start, end, "pass")
    if source.text.startswith("elif", start) and isinstance(first, ast.If):
        return start, end, f"else:{source.newline}{restyle(code, indent + step, step, source.newline)}"
    if before.endswith(":"):
        indent += step
    text = restyle(code, indent, step, source.newline)
    above = source.lines[first.lineno - 2].strip()
    if code.startswith("def ") and not before and above and not above.startswith("#") and not above.endswith(":"):
        return line_start, end, source.newline + text
    return start, end, source.newline + text if before else text.lstrip(" \t")


def clean(template: str) -> str:
    return textwrap.dedent(template).strip("\n")
