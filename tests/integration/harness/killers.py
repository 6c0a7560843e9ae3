"""Relays that kill a command at a chosen point of its talk with the broker."""

import re
import threading
from itertools import count

from tests.integration.harness.network import Relay


class Killer(Relay):
    """Kills a process in place of passing on the broker's nth answer to it."""

    def __init__(self, port, nth):
        super().__init__(port)
        self.victim, self.has_victim, self._left = None, threading.Event(), count(nth, -1)

    def on_answer(self):
        if next(self._left) == 0:
            self.has_victim.wait()
            self.victim.kill()


class StepKiller(Relay):
    """Kills a process as soon as the broker has carried out a change that is new to us."""

    CHANGE = re.compile(rb"\x01..\0\0..((?:\0\x28\0[\x0a\x14\x1e\x28]|\0\x32\0[\x14\x32]).*)", re.S)
    PROBE = re.compile(rb"\.nothing|\x06direct\x01")

    def __init__(self, port):
        super().__init__(port)
        self.steps, self.victim, self.has_victim = set(), None, threading.Event()
        self._is_due = False

    def start(self, lab, *command):
        self.has_victim.clear()
        self.victim = lab.start(*command, env={"SACCTL_URL": self.url})
        self.has_victim.set()
        return self.victim

    def on_request(self, data):
        found = self.CHANGE.match(data)
        if found and found[1] not in self.steps and not self.PROBE.search(data):
            self.steps.add(found[1])
            self._is_due = True

    def on_answer(self):
        if self._is_due:
            self._is_due = False
            self.has_victim.wait()
            self.victim.kill()
