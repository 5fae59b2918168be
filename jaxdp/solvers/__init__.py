"""The path from a call to a `Solution`, which every criterion and method shares."""
