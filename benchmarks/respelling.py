"""Writes a corpus case again in other words, without changing what it computes."""

import ast
import copy

TENSOR_METHODS = {"sum", "mean", "cumsum", "split", "transpose", "unsqueeze", "abs", "square", "any", "all", "softmax",
                  "sigmoid", "clamp", "argsort", "flatten", "exp", "ceil", "tanh", "max", "min"}  # fmt: skip
LAZY = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.JoinedStr)
SIMPLE = (ast.Assign, ast.Return)


def model_functions(tree):
    """Everything defined above `build`, but constructors and input makers."""
    end = next(index for index, node in enumerate(tree.body) if getattr(node, "name", "") == "build")
    functions = [node for top in tree.body[:end] for node in ast.walk(top) if isinstance(node, ast.FunctionDef)]
    return [node for node in functions if not node.name.startswith("_")]


def blocks(tree):
    for function in model_functions(tree):
        for node in ast.walk(function):
            for body in (getattr(node, "body", None), getattr(node, "orelse", None)):
                if isinstance(body, list) and body:
                    yield function, body


def names(node, context=ast.Load):
    return [each for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)]


def local_names(function):
    return {name.id for name in names(function, ast.Store)} | {
        each.arg for each in ast.walk(function) if isinstance(each, ast.arg)
    }


def eager_parts(node):
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, LAZY):
            yield from eager_parts(child)


def put(holder, old, new):
    class Swap(ast.NodeTransformer):
        def visit(self, node):
            return new if node is old else self.generic_visit(node)

    Swap().visit(holder)


def statements(code):
    return ast.parse(code).body


def rename(tree, rng):
    for function in model_functions(tree):
        arguments = {each.arg for each in ast.walk(function) if isinstance(each, ast.arg)}
        new = {
            name: f"v{rng.randrange(10**4)}_{index}"
            for index, name in enumerate(sorted(local_names(function) - arguments))
        }
        for name in names(function, ast.Load | ast.Store):
            name.id = new.get(name.id, name.id)


def alias_imports(tree, rng):
    aliases = {"torch": "th", "F": "fn", "pad_sequence": "stack_padded", "math": "maths"}
    imported = {
        each.asname or each.name
        for node in tree.body
        if isinstance(node, ast.Import | ast.ImportFrom)
        for each in node.names
    }
    aliases = {old: new for old, new in aliases.items() if old in imported}
    for function in model_functions(tree):
        for name in names(function):
            name.id = aliases.get(name.id, name.id)
    end = max(index for index, node in enumerate(tree.body) if isinstance(node, ast.Import | ast.ImportFrom))
    tree.body[end + 1 : end + 1] = statements("\n".join(f"{new} = {old}" for old, new in aliases.items()))


def hoist(tree, rng):
    for _, body in list(blocks(tree)):
        for statement in [each for each in body if isinstance(each, (*SIMPLE, ast.If, ast.For)) and rng.random() < 0.5]:
            whole = getattr(statement, {ast.If: "test", ast.For: "iter"}.get(type(statement), "value"))
            inner = [] if isinstance(whole, LAZY) else list(eager_parts(whole))
            parts = [
                each
                for each in (*inner, *[whole] * (not isinstance(statement, SIMPLE)))
                if isinstance(each, ast.Call | ast.BinOp | ast.ListComp | ast.Compare)
            ]
            if parts:
                part, name = rng.choice(parts), f"t{rng.randrange(10**6)}"
                put(statement, part, ast.Name(name, ast.Load()))
                body.insert(body.index(statement), *statements(f"{name} = {ast.unparse(part)}"))


def inline(tree, rng):
    for function, body in list(blocks(tree)):
        for first, second in list(zip(body, body[1:])):
            if (
                isinstance(first, ast.Assign)
                and isinstance(first.targets[0], ast.Name)
                and isinstance(second, SIMPLE)
                and first in body
            ):
                uses = [name for name in names(function, ast.Load | ast.Store) if name.id == first.targets[0].id]
                if (
                    len(uses) == 2
                    and (use := next((name for name in uses if name in eager_parts(second)), None))
                    and isinstance(use.ctx, ast.Load)
                ):
                    put(second, use, first.value)
                    body.remove(first)


def function_forms(tree, rng):
    for function in model_functions(tree):
        for call in [node for node in ast.walk(function) if isinstance(node, ast.Call) and rng.random() < 0.7]:
            if isinstance(call.func, ast.Attribute) and call.func.attr in TENSOR_METHODS:
                owner = ast.unparse(call.func.value)
                if owner in ("torch", "th"):
                    call.func.value = call.args.pop(0)
                elif owner not in ("F", "fn", "np", "math", "maths"):
                    call.args.insert(0, call.func.value)
                    call.func.value = ast.Name("torch", ast.Load())


def comprehensions_to_loops(tree, rng):
    for _, body in list(blocks(tree)):
        for statement in [each for each in body if isinstance(each, SIMPLE)]:
            for node in [each for each in eager_parts(statement) if isinstance(each, ast.ListComp | ast.GeneratorExp)]:
                (loop,), name = node.generators, f"items{rng.randrange(10**6)}"
                put(statement, node, ast.Name(name, ast.Load()))
                code = f"{name} = []\nfor {ast.unparse(loop.target)} in {ast.unparse(loop.iter)}:"
                code += f" {name}.append({ast.unparse(node.elt)})"
                body[body.index(statement) : body.index(statement)] = statements(code)


def move_into_helpers(tree, rng):
    places = [
        (function, each)
        for function, body in blocks(tree)
        for each in body
        if isinstance(each, SIMPLE) and isinstance(each.value, ast.Call | ast.BinOp | ast.ListComp)
    ]
    for function, statement in rng.sample(places, min(2, len(places))):
        inner = {name.id for name in names(statement.value, ast.Store)}
        free = ", ".join(sorted({name.id for name in names(statement.value)} & local_names(function) - inner))
        name = f"helper{rng.randrange(10**6)}"
        first = next(index for index, node in enumerate(tree.body) if isinstance(node, ast.FunctionDef | ast.ClassDef))
        tree.body.insert(first, *statements(f"def {name}({free}): return {ast.unparse(statement.value)}"))
        statement.value = ast.parse(f"{name}({free})", mode="eval").body


RESPELLINGS = [inline, comprehensions_to_loops, hoist, function_forms, move_into_helpers, rename, alias_imports]


def respell(source, rng, is_same_model):
    """Three or more respellings. One that changes the model, such as `torch.mean` on an array, is left out."""
    tree, chosen = ast.parse(source), rng.sample(RESPELLINGS, rng.randint(3, 5))
    for change in sorted(chosen, key=RESPELLINGS.index):
        changed = copy.deepcopy(tree)
        change(changed, rng)
        text = ast.unparse(ast.fix_missing_locations(changed))
        tree = ast.parse(text) if is_same_model(text) else tree
    return ast.unparse(tree)
