"""Checks a recorded history, using only its files and the standard library."""
