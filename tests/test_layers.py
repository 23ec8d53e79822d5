"""Checks that every import goes to a lower layer, and that the import graph is acyclic."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# From the top down. A component imports only from itself and from later lines.
LAYERS = [
    ["cli"],
    ["campaign"],
    ["inference"],
    ["benchmark.run", "benchmark.verification", "benchmark.export"],
    ["benchmark.settings"],
    ["benchmark.tuning", "benchmark.pretraining"],
    ["benchmark.execution"],
    ["benchmark.tracking"],
    ["benchmark.study"],
    ["benchmark.engine"],
    ["benchmark.config"],
    ["benchmark.learners"],
    ["benchmark"],  # only its __init__.py, which runs before any submodule
    ["datasets", "strategies", "reports"],
    ["common"],
]
DEPTHS = {component: depth for depth, layer in enumerate(LAYERS) for component in layer}
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in DEPTHS
    if "." not in package
    for path in (ROOT / package).rglob("*.py")
}


def get_component(module):
    parts = module.split(".")
    return ".".join(parts[:2]) if parts[0] == "benchmark" else parts[0]


def find_imports(source):
    """Return the pathal modules that `source` imports, including lazy and nested imports."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"relative import on line {node.lineno}"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                names.add(name if name.removeprefix("pathal.") in MODULE_PATHS else node.module)
    return {name.removeprefix("pathal.") for name in names if name.startswith("pathal.")}


def find_violations(module, imports):
    component = get_component(module)
    return [
        f"{module} imports {imported}"
        for imported in sorted(imports)
        if get_component(imported) != component
        and DEPTHS[get_component(imported)] <= DEPTHS[component]
    ]


@pytest.fixture(scope="module")
def import_graph():
    return {module: find_imports(path.read_bytes()) for module, path in MODULE_PATHS.items()}


def test_layers_list_every_component():
    assert set(map(get_component, MODULE_PATHS)) == set(DEPTHS)


def test_modules_import_only_from_lower_layers(import_graph):
    assert [line for item in import_graph.items() for line in find_violations(*item)] == []


def test_import_graph_is_acyclic(import_graph):
    assert set(TopologicalSorter(import_graph).static_order()) == set(MODULE_PATHS)


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("common.cache", "import pathal.datasets.base"),
        ("reports.build", "from pathal import strategies"),
        ("inference.slides", "lazy from pathal.campaign.state import FORMAT"),
        ("benchmark.learners.contract", "def f():\n    from pathal.benchmark.config import schema"),
        ("benchmark.study.resume", "from pathal.benchmark import settings"),
    ],
)
def test_layer_check_detects_upward_and_sibling_imports(module, source):
    assert len(find_violations(module, find_imports(source))) == 1
