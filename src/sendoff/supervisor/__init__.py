"""Runs workers as child processes, and replaces those that die or hang."""
