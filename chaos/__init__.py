"""A soak test: real producers and workers under random faults, and a checker of their history."""
