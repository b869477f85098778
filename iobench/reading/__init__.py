"""The Reader, the lazy array, and the executor that carries read plans out."""
