"""Folders, file lists and converted stores become a compact index of items."""
