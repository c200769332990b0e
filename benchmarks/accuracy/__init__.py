"""How often `diagnose` names the right part, on modelled fabrics."""
