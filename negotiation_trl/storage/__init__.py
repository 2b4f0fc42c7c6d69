"""Names, reads and writes every stored file."""
