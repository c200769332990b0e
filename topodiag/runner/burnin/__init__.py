"""A run that repeats a suite of steps for days: its cycles, resuming it, and restarting its job."""
