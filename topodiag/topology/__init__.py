"""The cluster's model, its YAML, its tiers and its cuts."""
