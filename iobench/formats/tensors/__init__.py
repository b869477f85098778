"""Files of tensors, which lie there uncompressed and are read by range."""
