"""The token tree: sequences that begin alike go through a model as a tree, each shared token once."""
