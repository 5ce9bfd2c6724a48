"""Durable workflows: tasks whose function is suspended, and replayed from stored steps."""
