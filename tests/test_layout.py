"""The package's imports, against the floors that docs/code.md gives."""

import ast
import graphlib
import re
import subprocess
import sys

from helpers import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in (ROOT / "vca_gen").rglob("*.py")
}
FLOORS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs" / "code.md").read_text(), re.M)


def imports_of(tree):
    """The package's modules that a file imports anywhere, also inside a function or for type checking."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            found |= {
                f"{node.module}.{alias.name}" if f"{node.module}.{alias.name}" in SOURCES else node.module
                for alias in node.names
            }
    return found & SOURCES.keys()


def floor_of(module):
    package = module.partition(".")[2].partition(".")[0]
    return FLOORS.index(package) if package in FLOORS else None


def test_the_manual_lists_every_package():
    assert sorted(FLOORS) == sorted(path.parent.name for path in (ROOT / "vca_gen").glob("*/__init__.py"))


def test_imports_go_only_downward():
    for module, tree in SOURCES.items():
        for target in imports_of(tree) - {"vca_gen"} if floor_of(module) is not None else ():
            assert floor_of(target) >= floor_of(module), f"{module} imports {target}"


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: imports_of(tree) for module, tree in SOURCES.items()}).static_order()
    assert set(order) == set(SOURCES)


def test_no_import_is_hidden_in_a_string():
    for module, tree in SOURCES.items():
        texts = [
            node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)
        ]
        assert not [text for text in texts if re.fullmatch(r"vca_gen\.[\w.]+", text)], module


def test_the_list_of_verbs_needs_no_torch():
    program = "import sys; from vca_gen.commands.main import main; main(['--help']); sys.exit('torch' in sys.modules)"
    assert "train" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
