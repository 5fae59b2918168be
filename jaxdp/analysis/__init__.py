"""What a policy does in a model: where it spends its time, and sampled episodes."""
