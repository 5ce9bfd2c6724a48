"""The SQLite engine, which also serves memory://."""
