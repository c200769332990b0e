"""Rounds, retests and deadlines: the step from a plan to samples."""
