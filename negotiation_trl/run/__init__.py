"""From a recipe to a run: parsing, the dry run, the warm start and the launch."""
