"""Pytrees, argument validation, array conversion and compiler hints."""
