"""The management commands, which Django discovers by module name."""
