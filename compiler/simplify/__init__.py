"""What can be known of a predicate before any plan: its bounds, faults, normal form and dead keys."""
