"""The package's shape, beyond the layers that `lint-imports` holds."""

import grimp
import networkx as nx


def test_no_modules_import_each_other_in_a_circle_even_for_typing():
    imports = grimp.build_graph("forkgym", cache_dir=None)
    graph = nx.DiGraph(
        (module, imported)
        for module in imports.modules
        for imported in imports.find_modules_directly_imported_by(module)
    )
    assert len(graph) > 300
    assert [group for group in nx.strongly_connected_components(graph) if len(group) > 1] == []
