"""How a queue's figures reach the management API: it reports them, and collectors fetch them.

The queue and each collector have a phase of their own, so figures of one answer differ in age.
"""

from collections import Counter

TICK = 5.0


class Reports:
    def __init__(self, queue):
        self._queue, self._node = queue, queue.node
        self._reported, self._counters, self._revision, self._is_due = None, Counter(), 0, False
        self.counts = self.details = None
        """The last report that each of two collectors has fetched."""
        self.rows = {}
        """For each consumer that is listed, whether it is flagged as active."""
        self.counters = Counter()
        self.loads = {}
        """For each consumer, the last few numbers of unacked messages that its channel reported."""
        self._loads = {}
        self.history = []
        """The time of each collection, with its counts and counters."""
        self._report()
        if queue.is_quorum:
            self._node.every(TICK, self._report, while_=self._exists)

    def wake(self):
        """A classic queue reports only after something has happened to it."""
        if not (self._queue.is_quorum or self._is_due):
            self._is_due = True
            self._node.later(self._node.statistics_interval, self._report)

    def collect_counters(self):
        """Channels report these, for all queues at once."""
        self._counters = self._queue.counters.copy()
        self._loads = {each: len(each.unacked) for each in self._queue.line}

    def collect_counts(self):
        self.counts, self.counters = self._reported, self._counters
        self.loads = {c: [*self.loads.get(c, [])[-3:], n] for c, n in self._loads.items()}
        self.history.append((self._node.now, self.counts, self.counters))

    def collect_details(self):
        self.details = self._reported

    def collect_rows(self):
        queue = self._queue
        self.rows = {each: each is queue.active or not queue.is_sac for each in queue.line}

    @property
    def latest(self):
        return self._reported

    def _exists(self):
        return self._node.queues.get(self._queue.name) is self._queue

    def _report(self):
        queue, self._is_due = self._queue, False
        if self._node.now < queue.slow_until or not queue.has_leader:
            return
        self._revision += 1000
        self._reported = {
            "messages": queue.ready + queue.held,
            "messages_ready": queue.ready,
            "messages_unacknowledged": queue.held,
            "reductions": self._revision,
            "message_bytes": sum(len(each.body) for each in queue.messages),
            "messages_ready_returned": len(queue.returned),
            "consumers": len(queue.line),
            "tag": queue.active and queue.active.tag,
            "policy": queue.policy,
        }
