"""Claims jobs, runs their handlers and stores their outcomes."""
