import time

from kombu import Connection, Queue
from kombu.mixins import ConsumerMixin
from work import QUEUE, SAC, URL, report, seconds_for


class Worker(ConsumerMixin):
    connection = Connection(URL)

    def get_consumers(self, consumer, channel):
        queue = Queue(QUEUE, queue_arguments=SAC)
        return [consumer([queue], on_message=self.handle, prefetch_count=1)]

    def handle(self, message):
        time.sleep(seconds_for(message.body))
        report(message.body)
        message.ack()


Worker().run()
