"""Moved."""

from topodiag.control.torch_store import Codec as Codec
