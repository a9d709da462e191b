"""sympy expressions over sizes, as Python code."""

from __future__ import annotations

import re

import sympy


class _Printer(sympy.printing.StrPrinter):
    printmethod = "_as_python"  # no class has it, so torch's own ways of printing are passed over

    def _print_Relational(self, relation: sympy.Rel) -> str:
        return f"{self._print(relation.lhs)} {relation.rel_op} {self._print(relation.rhs)}"

    def _binary(self, node: sympy.Basic, symbol: str) -> str:
        left, right = (self._print(each) if each.is_Atom else f"({self._print(each)})" for each in node.args)
        return f"({left} {symbol} {right})"

    def _print_FloorDiv(self, node: sympy.Basic) -> str:
        return self._binary(node, "//")

    def _print_Mod(self, node: sympy.Basic) -> str:
        return self._binary(node, "%")

    _print_PythonMod = _print_Mod

    def _print_Max(self, node: sympy.Basic) -> str:
        return f"torch.sym_{type(node).__name__.lower()}({', '.join(map(self._print, node.args))})"

    _print_Min = _print_Max


def size_code(expression: sympy.Basic) -> str:
    text = re.sub(r"(?<!\*)\*(?!\*)", " * ", _Printer().doprint(expression))
    # A term of a sum needs no brackets around its floor division.
    return re.sub(r"(^|\+ )\(+([\w.\[\]]+ // \d+)\)+($| \+)", r"\1\2\3", text) if expression.is_Add else text
