"""Prints the public names of the package in a folder, and the connector's settings.

A function gets a line for each way to call it, so that a new optional argument takes no line away.
The modules are parsed and not imported, since some need vLLM.
"""

import ast
import dataclasses
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path


def calls(name: str, positional: list[str], optional: int, keywords: dict[str, bool]) -> Iterator[str]:
    """The last `optional` arguments have defaults. `keywords` says which keyword-only ones do."""
    least = len(positional) - optional
    needed = [f"{keyword}=" for keyword, has_default in keywords.items() if not has_default]
    for count in range(least, len(positional) + 1):
        yield f"{name}({', '.join(positional[:count] + needed)})"
    for keyword, has_default in keywords.items():
        if has_default:
            yield f"{name}({', '.join([*positional[:least], *needed, f'{keyword}='])})"


def function_calls(name: str, node: ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[str]:
    args = node.args
    positional = [arg.arg for arg in args.posonlyargs + args.args if arg.arg not in ("self", "cls")]
    keywords = {
        arg.arg: default is not None for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True)
    }
    return calls(name, positional, len(args.defaults), keywords)


def is_record(node: ast.ClassDef) -> bool:
    marks = [ast.unparse(mark) for mark in node.decorator_list + node.bases]
    return any("dataclass" in mark or "NamedTuple" in mark for mark in marks)


def names(scope: str, body: list[ast.stmt]) -> Iterator[str]:
    for node in body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for part in ast.walk(target):
                    if isinstance(part, ast.Name) and not part.id.startswith("_"):
                        yield f"{scope}.{part.id}"
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            name = f"{scope}.{node.name}"
            yield name
            yield from names(name, node.body)
            if is_record(node):
                fields = [field for field in node.body if isinstance(field, ast.AnnAssign)]
                optional = sum(field.value is not None for field in fields)
                yield from calls(name, [ast.unparse(field.target) for field in fields], optional, {})
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            if node.name == "__init__":
                yield from function_calls(scope, node)
            elif node.name.startswith("_") and not node.name.endswith("__"):
                continue
            elif any(ast.unparse(mark).endswith("property") for mark in node.decorator_list):
                yield f"{scope}.{node.name}"
            else:
                yield from function_calls(f"{scope}.{node.name}", node)


def main(folder: Path) -> None:
    for path in sorted(folder.glob("[!_]*.py")):
        for line in names(path.stem, ast.parse(path.read_bytes()).body):
            print(line)
    sys.path.insert(0, str(folder.parent))
    for field in dataclasses.fields(importlib.import_module(f"{folder.name}.settings").Settings):
        print("setting", field.name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
