"""The part of a source file that can alter a score, as text to digest."""

import ast
from collections.abc import Iterator
from typing import TypeGuard

_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)
_RANGES = ("uniform", "randint", "randn", "choice", "grid_search")
_OUTPUT_ONLY = {"logging", "warnings", "ray", "sys", "matplotlib", "tqdm", "rich", "raynas"}


def of_module(source: bytes) -> bytes:
    """A module without its comments, layout, docstrings and the annotations of its functions.

    Tune's ranges and the keywords of a `Search` are left out too: a change to those is checked
    by its effect, so that ranges and limits may change freely wherever they are written.
    """
    if (tree := _parsed(source)) is None:
        return source
    for node in ast.walk(tree):
        if isinstance(node, _DOCUMENTED) and ast.get_docstring(node):
            node.body = node.body[1:]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.Call):
            if _called(node).startswith("tune.") and _called(node).endswith(_RANGES):
                node.func, node.args, node.keywords = ast.Name("range"), [], []
            elif _is_search(node):
                node.keywords = []
    return ast.unparse(tree).encode()


def of_config(source: bytes) -> bytes:
    """A config's statements that set the state of a library, with the constants that they use.

    Examples are `torch.set_default_dtype(...)` and `os.environ["MODE"] = ...`. No variable leads
    to their effect, so a fingerprint of the trial's values misses it.
    """
    if (tree := _parsed(source)) is None:
        return source
    end = min((node.lineno for node in ast.walk(tree) if _is_search(node)), default=None)
    statements = [x for x in _run_on_import(tree) if end is None or x.lineno < end]
    libraries = {name for statement in statements for name in _imported(statement)}
    effects = [x for x in statements if _root_of_effect(x) in libraries]
    used = {node.id for x in effects for node in ast.walk(x) if isinstance(node, ast.Name)}
    constants = [
        x
        for x in statements
        if isinstance(x, ast.Assign) and any(ast.unparse(name) in used for name in x.targets)
    ]
    return "\n".join(map(ast.unparse, [*constants, *effects])).encode()


def _parsed(source: bytes) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None


def _called(call: ast.Call) -> str:
    return ast.unparse(call.func) if isinstance(call.func, ast.Name | ast.Attribute) else ""


def _is_search(node: ast.AST) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and _called(node) in ("Search", "raynas.Search")


def _run_on_import(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt) and not isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield child
            yield from _run_on_import(child)


def _imported(statement: ast.stmt) -> Iterator[str]:
    """The names that a statement binds to libraries, but for those that only print or launch."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        for alias in statement.names:
            package = getattr(statement, "module", None) or alias.name
            if package.partition(".")[0] not in _OUTPUT_ONLY:
                yield alias.asname or alias.name.partition(".")[0]


def _root_of_effect(statement: ast.stmt) -> str | None:
    """`torch` for both `torch.manual_seed(0)` and `torch.backends.cudnn.allow_tf32 = False`."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        node = statement.value.func
    elif isinstance(statement, ast.Assign) and not isinstance(statement.targets[0], ast.Name):
        node = statement.targets[0]
    else:
        return None
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
