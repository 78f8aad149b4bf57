"""Networks, traffic and scenarios as plain data."""
