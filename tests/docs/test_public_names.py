"""Examples and notebooks use only the names that jaxembed exports."""

import ast
import inspect
import json

import pytest
from helpers import ROOT

import jaxembed

INTERNAL_FIELDS = {"layout", "stacks"}  # of tables, which have no underscore but are not in the reference


def code_of(path):
    if path.suffix == ".py":
        return path.read_text("utf-8")
    cells = json.loads(path.read_text("utf-8"))["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def is_exported(name):
    """Follows a dotted name through each module's `__all__`, as far as it names modules."""
    value = jaxembed
    for part in name.split(".")[1:]:
        if not inspect.ismodule(value):
            break
        if part not in (*value.__all__, "__version__"):
            return False
        value = getattr(value, part)
    return True


def private_names(code):
    nodes, imported, used = list(ast.walk(ast.parse(code))), {}, set()
    for node in (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        imported |= {x.asname or x.name: prefix + x.name for x in node.names}
    for node in (node for node in nodes if isinstance(node, ast.Attribute)):
        first, _, rest = ast.unparse(node).partition("(")[0].partition(".")
        used.add(f"{imported.get(first)}.{rest}")
    ours = {name for name in {*imported.values(), *used} if name.split(".")[0] == "jaxembed"}
    return {name for name in ours if not is_exported(name)} | {
        ast.unparse(node)
        for node in nodes
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
        if node.attr in INTERNAL_FIELDS or (node.attr.startswith("_") and not node.attr.endswith("__"))
    }


@pytest.mark.parametrize(
    "path", sorted([*ROOT.glob("examples/*.py"), *ROOT.glob("notebooks/*.ipynb")]), ids=lambda path: path.name
)
def test_only_public_names_are_used(path):
    assert private_names(code_of(path)) == set()


@pytest.mark.parametrize(
    "code",
    [
        "import jaxembed.tools.demo",
        "from jaxembed.workloads import clicks",
        "from jaxembed.tools.memory import memory_report",
        "import jaxembed as je; je.workloads.checks",
        "from jaxembed import optim; optim.fusion.fused",
        "tables.stacks[0]",
        "tables._repr_html_()",
    ],
)
def test_a_private_name_is_found(code):
    assert private_names(code)
