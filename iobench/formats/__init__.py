"""One module or folder a format. Plugins subclass what this package exports."""

from iobench.formats.base import Container, Format, Library, Listing, StoredArray

__all__ = ["Container", "Format", "Library", "Listing", "StoredArray"]
