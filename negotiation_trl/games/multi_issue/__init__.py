"""A deal over several issues, which the two sides value differently."""
