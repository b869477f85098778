"""Finding the user's loader, and where its time goes."""
