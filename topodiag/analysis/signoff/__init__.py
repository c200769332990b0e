"""Several runs of one cluster, joined into one verdict."""
