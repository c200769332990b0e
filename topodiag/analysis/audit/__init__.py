"""Faults that show in the cabling itself, with nothing measured."""
