"""File systems and blobs: the only code that opens, stats or lists the user's data. It knows no format."""
