"""Backward induction. The pass that finds the values sees no tangents, and a second pass gives derivatives."""
