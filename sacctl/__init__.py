"""Run, inspect and prove RabbitMQ Single Active Consumer queues."""
