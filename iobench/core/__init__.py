"""Items, regions, crops, units and errors: the words that every layer shares."""
