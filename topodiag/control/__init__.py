"""How ranks talk, behind one Protocol."""
