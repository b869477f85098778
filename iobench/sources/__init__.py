"""Folders, file lists and converted datasets become a compact index of items."""
