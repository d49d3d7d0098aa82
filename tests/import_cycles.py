"""Fails on any cycle of imports, type-only and late ones included. `make lint` runs it.

import-linter compares siblings, and so misses a cycle through a package's own `__init__`.
"""

import sys

import grimp
import networkx as nx

imports = grimp.build_graph("dryrank", "emulator", "hwmode", cache_dir=None)
graph = nx.DiGraph(
    {name: imports.find_modules_directly_imported_by(name) for name in imports.modules}
)
if cycle := next(nx.simple_cycles(graph), None):
    sys.exit(f"import cycle: {' -> '.join([*cycle, cycle[0]])}")
