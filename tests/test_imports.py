"""import-linter finds cycles among siblings. This also finds those through a package's `__init__.py`."""

import graphlib

import grimp


def test_no_module_imports_itself_by_any_chain():
    graph = grimp.build_graph("rondel", "horovod", cache_dir=None)
    assert len(graph.modules) > 100
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    imports["rondel.cpu.native"].discard("rondel.cpu")  # this is the extension module _layers
    graphlib.TopologicalSorter(imports).prepare()  # raises with the cycle
