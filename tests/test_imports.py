"""What `lint-imports` cannot check: its contract against cycles takes each package as a whole."""

import grimp
import networkx as nx


def test_no_modules_import_each_other_even_for_type_checking():
    package = grimp.build_graph("topodiag", cache_dir=None)
    imports = nx.DiGraph({name: package.find_modules_directly_imported_by(name) for name in package.modules})
    assert imports.has_edge("topodiag.topology.fabric", "topodiag.topology.model")
    assert [modules for modules in nx.strongly_connected_components(imports) if len(modules) > 1] == []
