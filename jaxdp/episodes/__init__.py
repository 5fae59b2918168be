"""What a discount of 1 needs: the graph's verdicts, policies that are sure to end, and a bound with no contraction."""
