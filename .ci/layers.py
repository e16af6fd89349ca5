"""Checks that each package imports only from lower layers, and only `backends` a framework."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "agnoload"
LAYERS = [
    {"kernels"},
    {"columns"},
    {"plan"},
    {"backends", "workers"},
    {"datasets", "collate"},
    {"readers"},
    {"pipeline", "inspection"},
    {"loader", "cli", "__init__", "__main__"},
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}
FRAMEWORKS = {"jax", "jaxlib", "torch"}


def imports(path: Path) -> Iterator[tuple[int, list[str]]]:
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from ((node.lineno, f"{module}.{alias.name}".split(".")) for alias in node.names)


def is_allowed(owner: str, module: list[str]) -> bool:
    if module[0] in FRAMEWORKS:
        return owner == "backends"
    if module[0] != "agnoload":
        return bool(module[0])  # A relative import would hide its layer.
    target = module[1] if module[1:] and module[1] in RANKS else "__init__"
    return target == owner or RANKS[target] < RANKS[owner] or RANKS[owner] == len(LAYERS) - 1


faults = [
    f"{path.relative_to(PACKAGE.parent)}:{line}: may not import {'.'.join(module)}"
    for path in sorted(PACKAGE.rglob("*.py"))
    for line, module in imports(path)
    if not is_allowed(path.relative_to(PACKAGE).parts[0].removesuffix(".py"), module)
]
sys.exit("\n".join(faults) or None)
