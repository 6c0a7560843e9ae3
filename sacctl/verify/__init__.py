"""`verify`: the checker, and the readers of logs."""
