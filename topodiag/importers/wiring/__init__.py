"""Topologies from the files that sites already have: a module for each format."""
