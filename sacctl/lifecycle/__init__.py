"""`declare`, `delete` and `migrate`."""
