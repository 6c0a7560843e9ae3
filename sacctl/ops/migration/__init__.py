"""Moving live traffic from one queue or group to another."""
