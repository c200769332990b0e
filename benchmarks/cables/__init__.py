"""How often forwarding tables name the exact cable, and how long they take to read."""
