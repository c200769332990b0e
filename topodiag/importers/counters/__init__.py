"""Readings of ports' counters and link quality, as switches' and NICs' tools print them."""
