"""What every transport shares of a collective: its work, its data and the check of its result."""
