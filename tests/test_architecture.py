"""Imports run one way, and the search never sees TVM."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import networkx as nx
import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"roller": "roller", "hardware": "roller.hardware", "policies": "roller.policies"}
STAGES = [
    ["errors", "dtypes", "files", "versions"],
    ["hardware"],
    ["model"],
    ["footprint", "config", "arguments", "storage"],
    ["read"],
    ["analysis"],
    ["policies"],
    ["node", "records", "tensorcore", "emit", "idle"],
    ["schedule"],
]  # everything else is an entry point
WITHOUT_TVM = ("model", "analysis", "policies", "footprint", "config", "emit")


def modules():
    for folder, package in FOLDERS.items():
        for path in (ROOT / folder).rglob("*.py"):  # which does not follow the two links
            parts = path.relative_to(ROOT / folder).with_suffix("").parts
            yield ".".join([package, *parts]).removesuffix(".__init__"), ast.parse(path.read_text())


MODULES = dict(modules())


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in MODULES else node.module


def part(module):
    return [*module.split("."), ""][1]


def stage(module):
    return next((n for n, parts in enumerate(STAGES) if part(module) in parts), len(STAGES))


GRAPH = nx.DiGraph(
    (name, other)
    for name, tree in MODULES.items()
    for other in imports(tree.body)
    if other in MODULES
)


def test_a_stage_imports_only_from_those_above_it():
    assert len(GRAPH) > 50
    assert [(a, b) for a, b in GRAPH.edges if stage(b) > stage(a)] == []


def test_there_is_no_cycle():
    assert list(nx.simple_cycles(GRAPH)) == []


@pytest.mark.parametrize("name", WITHOUT_TVM)
def test_the_search_never_imports_tvm(name):
    trees = [tree for module, tree in MODULES.items() if part(module) == name]
    assert trees
    assert not [m for tree in trees for m in imports(ast.walk(tree)) if m.startswith("tvm")]


def test_scheduling_does_not_load_tvms_slow_intrinsics():
    code = (
        "import roller, sys; f = roller.ops.matmul(512, 512, 512);"
        "roller.apply_config(f, roller.emit_configs(f, 'a100')[0]);"
        "assert not [m for m in sys.modules if m.startswith('tvm.s_tir.tensor_intrin')]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {name.rpartition(".")[0] or name for name in MODULES}
