"""The transport for a hub, which is an HTTP client built on httpx."""
