"""Static checks of a Python example against the library."""

import ast
import builtins
import inspect

from interp import Workspace


def find_free_names(text):
    """Return the names that the source `text` uses but never defines."""
    nodes = list(ast.walk(ast.parse(text)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    defined_names = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    defined_names |= {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    defined_names |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    defined_names |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return {name.id for name in names} - defined_names - set(dir(builtins))


def check_calls(text):
    """Raise unless the imports in `text` resolve, and its calls to them and to `workspace` match their signatures."""
    tree, namespace = ast.parse(text), {"workspace": Workspace()}
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), "<imports>", "exec"), namespace)

    def resolve_node(node):
        if isinstance(node, ast.Name):
            return namespace.get(node.id)
        if isinstance(node, ast.Call) and resolve_node(node.func) is Workspace:
            return namespace["workspace"]
        if isinstance(node, ast.Attribute) and (owner := resolve_node(node.value)) is not None:
            return getattr(owner, node.attr)
        return None

    for node in ast.walk(tree):
        resolve_node(node)
        callee = resolve_node(node.func) if isinstance(node, ast.Call) else None
        if getattr(callee, "__module__", "").partition(".")[0] in ("interp", "steering", "sae"):
            inspect.signature(callee).bind(*node.args, **{keyword.arg: None for keyword in node.keywords})
