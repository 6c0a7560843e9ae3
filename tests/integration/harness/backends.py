"""A real and a simulated broker with the same few controls, for the contract tests."""

import asyncio
import math

from sacctl.rabbit.endpoints import Choices, resolve


class Real:
    """rabbitmqctl runs in a thread, since on a busy machine it can outlast our heartbeats."""

    def __init__(self, lab):
        self._lab, self.version = lab, lab.version

    def run(self, coroutine):
        return asyncio.run(coroutine)

    def broker(self, **rights):
        """With `rights`, as a new user who has only those. With `read=None`, no access at all."""
        login = {}
        if rights:
            user = self._lab.user("management", **{k: v for k, v in rights.items() if v})
            login = {"username": user["SACCTL_USERNAME"], "password": user["SACCTL_PASSWORD"]}
            if None in rights.values():
                self._lab.api("DELETE", "permissions", self._lab.vhost, login["username"])
        return resolve(Choices((self._lab.url,), (self._lab.sandbox.apis[0],), **login), Choices())

    async def suspend_leader(self, queue):
        await asyncio.to_thread(self._lab.tell_leader, "suspend", queue)

    async def resume_leader(self, queue):
        await asyncio.to_thread(self._lab.tell_leader, "resume", queue)

    async def dangling_sources(self):
        return await asyncio.to_thread(self._lab.dangling_sources)


class Simulated:
    def __init__(self, lab):
        self._lab, self.version, self.run = lab, lab.node.version[:2], lab.call

    def broker(self, **rights):
        if None in rights.values():
            rights = dict.fromkeys(("configure", "write", "read"), "")
        return self._lab.broker(self._lab.user(**rights) if rights else "guest")

    async def suspend_leader(self, queue):
        self._lab.node.queues[queue].slow_until = math.inf

    async def resume_leader(self, queue):
        self._lab.node.queues[queue].slow_until = self._lab.node.now

    async def dangling_sources(self):
        return {each.source for each in self._lab.node.dangling_bindings()}
