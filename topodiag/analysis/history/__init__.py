"""What a run shows as a whole: its steps, folded one at a time into a single result."""
