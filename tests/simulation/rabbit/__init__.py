"""RabbitMQ, as far as sacctl relies on it. test_contract.py keeps it true to the real one."""
