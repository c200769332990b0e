"""InfiniBand forwarding tables, as `dump_fts`, `ibroute`, OpenSM and ibdiagnet write them."""
