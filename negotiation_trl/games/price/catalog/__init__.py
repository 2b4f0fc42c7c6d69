"""Products: their files, columns, prices and splits. Imports no torch."""
