"""Read-only views of a store, shared by the CLI, the dashboard and the Prometheus collector."""
