"""RabbitMQ, as far as sacctl relies on it. `tests/contract` keeps it true to the real one."""
