"""Naming cables under ECMP by traces: on modelled fabrics, and on the lab."""
