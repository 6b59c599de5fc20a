"""What is known of a predicate before any plan: its normal form, bounds, faults and dead keys."""
