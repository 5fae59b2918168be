"""What is optimised: each criterion has its own special cases, and its public functions."""
