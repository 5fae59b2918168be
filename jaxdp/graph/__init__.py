"""What can reach what. Any chance above 0 is a move, and nothing here depends on its size."""
