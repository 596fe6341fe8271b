"""Rules about the source that ruff and import-linter cannot hold."""

import ast
import re

from helpers import ROOT

SOURCES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in ROOT.glob("jaxembed/**/*.py")}
KIND_TEST = re.compile(
    r"placement\w*(\[\w+\])?\.kind|\.is_offloaded|id_map\.(offloaded|pruned|tables)"
    r"|isinstance\([^)]*\b(PackedRows|QuantizedTables|CacheSlots|Pruning|MeshPlacement|MeshRouter)\b"
)


def test_no_module_imports_a_private_name():
    found = [
        (path, name.name)
        for path, source in SOURCES.items()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom)
        for name in node.names
        if re.match(r"_[^_]", name.name)
    ]
    assert found == []


def test_the_architecture_page_names_each_place_that_tests_the_kind_of_a_table():
    page = (ROOT / "docs/architecture.md").read_text()
    named = re.findall(
        r"`([\w/.]+)`", page.partition("### Where the kind of table matters")[2].partition("\n## ")[0]
    )
    found = {path.removeprefix("jaxembed/") for path, source in SOURCES.items() if KIND_TEST.search(source)}
    assert [path for path in found if not path.startswith(tuple(named))] == []
