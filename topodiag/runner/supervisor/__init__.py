"""What runs outside a burn-in's job, and starts it again when it has lost a rank or a node."""
