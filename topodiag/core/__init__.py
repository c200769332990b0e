"""The types that every layer shares: parts and findings."""
