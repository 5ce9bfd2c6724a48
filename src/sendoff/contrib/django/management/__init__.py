"""Sendoff's extensions of `manage.py`."""
