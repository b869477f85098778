"""From measurements to a verdict. Nothing here measures."""
