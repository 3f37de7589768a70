"""A program written against any release keeps working. Each .txt file here lists one, and is never edited."""

import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest
from surface import flags_of

# The first release's Triton kernels were rewritten. Their device code and its launching were no interface of their
# own, and `fused_vca`, `fused_adaln` and the custom ops around them are held like everything else.
INSIDE_THE_FIRST_KERNELS = re.compile(r"vca_gen\.ops\.(\w+_kernels|vca_launch)\b.*")


def attribute_of(owner, name):
    if isinstance(owner, type) and not hasattr(owner, name):
        fields = {*getattr(owner, "model_fields", ())}
        fields |= {each for base in owner.__mro__ for each in vars(base).get("__annotations__", ())}
        if name in fields:
            return None
        if issubclass(owner, tuple):
            owner = owner(*range(1, len(owner._fields) + 1))
    return getattr(owner, name)


def why_not_callable_so(function, listed):
    function = getattr(function, "_init_fn", function)  # A custom op's own function.
    renamed = getattr(function, "old_argument_names", {})
    now = inspect.signature(function).parameters
    now = {name: each for name, each in now.items() if name not in ("self", "cls")}
    old = [
        renamed.get(name.rstrip("="), name.rstrip("=")) + "=" * name.endswith("=")
        for name in filter(None, listed.split(", "))
    ]
    positional = [name.rstrip("=") for name in (old[: old.index("*")] if "*" in old else old)]
    takes_any = any(each.kind is each.VAR_POSITIONAL for each in now.values())
    if list(now)[: len(positional)] != positional and not (takes_any and next(iter(now)) not in positional):
        return f"it takes {list(now)}"
    required = {
        name for name, each in now.items() if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    }
    lost = {name.rstrip("=") for name in old if name != "*"} - now.keys()
    return (
        f"it needs {required - set(old)}"
        if required - set(old)
        else f"it lacks {lost}"
        if lost and not takes_any
        else None
    )


def why_broken(line, flags):
    if " --" in line:
        verb, flag = line.split()
        return None if flag in flags(verb) else "it is gone"
    module, path, listed = re.fullmatch(r"([\w.]+)(?::([\w.]+))?(?:\((.*)\))?", line).groups()
    try:
        found = functools.reduce(attribute_of, path.split(".") if path else [], importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        return str(error)
    return None if listed is None else why_not_callable_so(found, listed)


@pytest.mark.parametrize("release", sorted(Path(__file__).parent.glob("*.txt")), ids=lambda path: path.stem)
def test_every_released_name_argument_and_flag_still_works(release):
    lines, flags = release.read_text().splitlines(), functools.cache(flags_of)
    if release.stem == "18cf59a":
        lines = [line for line in lines if not INSIDE_THE_FIRST_KERNELS.fullmatch(line)]
    assert len(lines) > 1000
    broken = [f"{line}: {reason}" for line in lines if (reason := why_broken(line, flags))]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    "line",
    [
        "vca_gen.gone",
        "vca_gen:gone",
        "vca_gen.cli.sample:SampleConfig.gone",
        "vca_gen.runtime.files:write_text(text, path)",
        "vca_gen.runtime.files:write_text(path)",
        "vca_gen.runtime.files:write_text(path, text=)",
        "sample --gone",
    ],
)
def test_each_kind_of_break_is_noticed(line):
    assert why_broken(line, flags_of)
