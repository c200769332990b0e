"""The versioned records of a run."""
