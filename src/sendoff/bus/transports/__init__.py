"""The transports that carry messages between systems."""
