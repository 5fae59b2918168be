"""How a state's outcomes and actions combine into its value."""
