import graphlib

import pytest

pytestmark = pytest.mark.extras


def test_no_file_imports_itself_by_way_of_others():
    """Imports inside functions and under TYPE_CHECKING count. A failure lists the cycle."""
    import grimp

    graph = grimp.build_graph("canter", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("canter.training.loop") < order.index("canter.training.trainer")
