"""Tell whether a GPU cluster's network is sound and, if not, which part to fix."""
