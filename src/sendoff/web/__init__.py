"""Server set-up and request security, shared by the hub and the dashboard."""
