"""The methods that propose values. Each is an `init` and a `step` for the one loop."""
