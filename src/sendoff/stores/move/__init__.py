"""Copies a whole store to another database, for `sendoff move`."""
