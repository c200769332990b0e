"""One `Analyzer` for each source of evidence. `analysis/analyze.py` lists them."""
