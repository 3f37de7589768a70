"""Lists what a release offers to programs: its modules, names, arguments, settings and flags.

To record a release, run `python tests/releases/surface.py > tests/releases/COMMIT.txt` at its commit. Each line is
`module`, `module:name`, `module:name(arguments)` with `=` after each argument that has a default, or `verb --flag`.
"""

import ast
import contextlib
import io
import re
from pathlib import Path

import vca_gen
from vca_gen.cli.main import VERBS, main


def arguments_of(function):
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    names = [each.arg + "=" * (place >= len(positional) - len(given.defaults)) for place, each in enumerate(positional)]
    names += ["*"] * bool(given.kwonlyargs) + [f"{each.arg}=" for each in given.kwonlyargs]
    return ", ".join(name for name in names if name not in ("self", "cls"))


def names_in(body, prefix=""):
    for node in body:
        if isinstance(node, ast.FunctionDef) and (node.name[0] != "_" or node.name in ("__init__", "__call__")):
            is_property = any("property" in ast.unparse(each) for each in node.decorator_list)
            yield prefix + node.name + ("" if is_property else f"({arguments_of(node)})")
        elif isinstance(node, ast.ClassDef) and node.name[0] != "_":
            yield prefix + node.name
            yield from names_in(node.body, f"{node.name}.")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            found = [each.id for each in ast.walk(target) if isinstance(each, ast.Name)]
            yield from (prefix + name for name in found if name[0] != "_" and name not in ("log", "T"))


def flags_of(verb):
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.suppress(SystemExit):
        main([verb, "--help"])
    entries = re.findall(r"^  (-.*?)(?:  |$)", said.getvalue(), re.M)
    return {flag for entry in entries for flag in re.findall(r"--[\w-]+", entry)}


if __name__ == "__main__":
    package = Path(vca_gen.__file__).parent
    print(*(f"vca_gen:{name}" for name in vca_gen.__all__), sep="\n")
    for path in sorted(package.rglob("*.py")):
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        if not module.endswith("__main__"):
            print(module, *(f"{module}:{name}" for name in names_in(ast.parse(path.read_text()).body)), sep="\n")
    for verb in VERBS:
        print(*(f"{verb} {flag}" for flag in sorted(flags_of(verb))), sep="\n")
