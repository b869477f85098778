"""Archives whose members are files of other formats."""
