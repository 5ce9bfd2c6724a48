"""Stores, uploads, reads and deletes the files attached to jobs and messages."""
