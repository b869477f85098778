"""A result as terminal text, HTML, Markdown or CSV, and two results compared. Nothing here measures."""
