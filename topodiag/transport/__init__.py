"""Ways to move and check bytes, behind one Protocol."""
