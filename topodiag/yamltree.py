"""Moved."""

from topodiag.yamlfile import plain_key as plain_key
