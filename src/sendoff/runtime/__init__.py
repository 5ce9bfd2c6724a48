"""Concurrency helpers that hold no queue logic."""
