"""Tables as Hugging Face's `datasets` writes them: one column gives the items, and the others are labels."""
