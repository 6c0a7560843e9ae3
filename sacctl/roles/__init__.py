"""`handover`, `rebalance` and `resume`: who consumes a queue."""
