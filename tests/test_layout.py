"""The rules of docs/architecture.md that import-linter does not check."""

import ast
import re
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import tidnorm

ROOT = Path(tidnorm.__file__).parent
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path.read_text(
        "utf-8"
    )
    for path in ROOT.rglob("*.py")
}


def imports_of(source):
    """Those inside functions and those for type checkers too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else node.module for name in names)


def test_no_file_imports_itself_through_others():
    # The top level resolves its names on first use, and holds the version.
    graph = {name: set(imports_of(source)) - {"tidnorm"} for name, source in SOURCES.items()}
    assert set(TopologicalSorter(graph).static_order()) >= set(SOURCES)


def test_no_package_holds_over_a_quarter_of_the_source():
    lines = Counter()
    for name, source in SOURCES.items():
        lines[name.partition(".")[2].partition(".")[0]] += source.count("\n")
    assert max(lines.values()) <= lines.total() / 4


def test_one_file_reaches_into_torch():
    private = re.compile(r"\b(torch|triton|nn|dist)(\.\w+)*\._[a-zA-Z]|from (torch|triton)\S* import .*\b_\w")
    assert [name for name, source in SOURCES.items() if private.search(source)] == ["tidnorm._core.internals"]


def test_a_verb_stays_a_function_after_its_package_is_imported():
    code = "import tidnorm.fold.plan, tidnorm; from tidnorm import fold; assert fold.__name__ == 'fold'"
    subprocess.run([sys.executable, "-c", code], check=True)
