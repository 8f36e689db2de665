"""Saving and loading results, without pickle."""

from posterax.storage.files import load, save

__all__ = ["load", "save"]
