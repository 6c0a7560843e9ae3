"""`pause`: stop the work on some queues, whoever consumes them, while publishers go on."""
