"""What the two sides bargain over, where it comes from, and which of its deals are the best."""
