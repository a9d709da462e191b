"""What the catalog uses of the layers below. Patterns import only `rewrite` and `analysis`, so add to this list."""

from autofix.diagnose.divergence import tests_in
from autofix.diagnose.export import guards_at_failure
from autofix.diagnose.untried import is_validation, validating_tests
from autofix.errors import raise_shortage
from autofix.frames import is_installed
from autofix.inputs.generate import plainest_at
from autofix.inputs.infer import runs_at
from autofix.inputs.sample import Trait
from autofix.inputs.shapes import Linear, Refinement, Symbol
from autofix.observe.coverage import Watched, find_rare_outcomes
from autofix.observe.facts import ITEMS_KEPT, Facts, Value, facts_of_each, record
from autofix.observe.operations import NEED_ENTRIES, Arithmetic, Comparisons, Raising
from autofix.observe.probes import executed_functions, forced, probed, probed_module, record_calls
from autofix.observe.risks import OF_NUMBERS, OF_OPERATORS, risk_of
from autofix.padding.graphs import CannotPad, is_dynamic, operator_name, shape_of
from autofix.padding.needs import Mask, masks_for
from autofix.rebuild.calls import CallGraph
from autofix.rebuild.closures import contents_of
from autofix.rebuild.modules import has_hooks, has_own_call
from autofix.rebuild.state import has_other_name, reachable
from autofix.running.compare import Comparison, no_noise
from autofix.running.emulation import as_if_exporting
from autofix.running.suite import OBSERVED, Case
from autofix.source.files import FunctionId
from autofix.source.helpers import NEEDS
from autofix.source.layout import block, branch_comments, call_code, compound_end, lines
from autofix.source.locate import Frame, extent, frame_of, function_of
from autofix.source.patchset import PatchSet
from autofix.source.sizes import size_code
from autofix.targets.base import COND, LOOP, REPEATS
from autofix.targets.tensorrt import MAX_RANK
from autofix.torch_private import is_fake, is_unbacked, python_source, symbolic, tree_leaves, with_symbolic_size
from autofix.torch_private.stacks import is_python_test
from autofix.torch_private.watch import ExportWatch

__all__ = [
    "Arithmetic",
    "COND",
    "CallGraph",
    "CannotPad",
    "Case",
    "Comparison",
    "Comparisons",
    "ExportWatch",
    "Facts",
    "Frame",
    "FunctionId",
    "ITEMS_KEPT",
    "LOOP",
    "REPEATS",
    "Linear",
    "MAX_RANK",
    "Mask",
    "NEEDS",
    "OBSERVED",
    "OF_NUMBERS",
    "OF_OPERATORS",
    "PatchSet",
    "Raising",
    "NEED_ENTRIES",
    "Refinement",
    "Symbol",
    "Trait",
    "Value",
    "Watched",
    "as_if_exporting",
    "block",
    "branch_comments",
    "call_code",
    "compound_end",
    "contents_of",
    "executed_functions",
    "extent",
    "facts_of_each",
    "find_rare_outcomes",
    "forced",
    "frame_of",
    "function_of",
    "guards_at_failure",
    "has_hooks",
    "has_other_name",
    "has_own_call",
    "is_dynamic",
    "is_fake",
    "is_installed",
    "is_python_test",
    "is_unbacked",
    "is_validation",
    "lines",
    "masks_for",
    "no_noise",
    "operator_name",
    "plainest_at",
    "probed",
    "probed_module",
    "reachable",
    "python_source",
    "raise_shortage",
    "record",
    "record_calls",
    "risk_of",
    "runs_at",
    "shape_of",
    "size_code",
    "symbolic",
    "tests_in",
    "tree_leaves",
    "validating_tests",
    "with_symbolic_size",
]
