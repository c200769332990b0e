"""The types that every layer shares: parts, findings, and what a transport can show."""
