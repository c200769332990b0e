"""A flow model that makes samples."""
