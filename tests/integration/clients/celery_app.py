"""A Celery worker with its defaults, and one task that is due in 15 minutes: celery_app.py URL"""

import sys

from celery import Celery
from kombu import Queue

app = Celery(broker=sys.argv[1])
app.conf.task_queues = [Queue("q", queue_arguments={"x-single-active-consumer": True})]
app.conf.task_default_queue = "q"
# RabbitMQ 4.3 refuses the transient queues of Celery's remote control.
app.conf.worker_enable_remote_control = False


@app.task(name="remind")
def remind():
    pass


remind.apply_async(countdown=900)
app.worker_main(["worker", "--pool=solo", "--without-mingle", "--without-gossip"])
