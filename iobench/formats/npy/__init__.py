"""numpy's files: npy, npz and headerless memmaps."""
