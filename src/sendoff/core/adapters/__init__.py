"""Conversion between typed values and JSON, for the cases that msgspec alone does not cover."""
