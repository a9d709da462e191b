from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.libraries import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Decline, Example, Pattern
from autofix.rewrite.site import Site

_FORWARD = """
    def forward(self, x):
        try:
            return self.linear(x{})
        except TypeError:
            return self.linear(x)
    """


class CaughtCall(Pattern):
    """A submodule whose call raises into a handler, as when a keyword is tried first, is called past export's tracer.

    The tracer keeps a stack of modules, which an error leaves out of step. Hooks still run. The program's nodes then
    count as the caller's in `nn_module_stack`.

    Why it is right: `Module.__call__` only passes its arguments on to the method that is called instead. A
    class with a `__call__` of its own is called as before.
    """

    name = "caught-call"
    rank = 97
    causes = (Cause.CAUGHT_CALL,)
    examples = (
        Example(_FORWARD.format(", lengths=None"), "torch.randn(3, 4)", "({0: n},)"),
        Example(_FORWARD.format(""), "torch.randn(3, 4)", "({0: n},)", matches=False),
    )
    after = """
        def forward(self, x):
            try:
                return _unstacked(self.linear)(x, lengths=None)
            except TypeError:
                return self.linear(x)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if site.is_innermost and isinstance(call := site.node, ast.Call):
            if site.calls_helper(call.func, runtime._unstacked.__name__):
                raise Decline("the submodule that raises has a `__call__` of its own, which must run")
            edit = site.edit(f"an error from `{ast.unparse(call.func)}` no longer upsets export's stack of modules")
            yield edit.replace(call.func, f"{site.helper(runtime._unstacked)}({site.code(call.func)})")
