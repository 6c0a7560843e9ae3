"""`QUEUE.held`, where the messages of failing keys wait."""
