"""A simulated RabbitMQ in virtual time, and the commands that are tested against it."""
