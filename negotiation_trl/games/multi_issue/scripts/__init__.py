"""The scripted players of this game, and the lessons that a warm start takes from them."""
