"""A module for each format of other tools."""
