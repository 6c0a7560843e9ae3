"""The operator's part in a drill on a queue with a delivery limit.

Workers stay out of the line when a failing message nears that limit, until a policy lifts it.
"""

import asyncio
import re
from contextlib import suppress

from sacctl.base.errors import BadUsage, BrokerError, CannotTell
from sacctl.base.unknown import Unknown
from sacctl.broker.gateway import reaching
from sacctl.drill.crew import Crew
from sacctl.drill.member import Testbed
from sacctl.rabbit.fixes import LEAST_PRIORITY
from sacctl.rabbit.queues import NEVER_REACHED, Policy
from sacctl.status.logic.evidence import Evidence

RETURNS_IN_A_ROUND = 10
"""An upper bound on what one round's fault, peek and handovers add to a message's returns."""
_COUNTS, _BETWEEN_COUNTS = 6, 0.5
"""The line must be empty at this many counts in a row. A mere rejoin does not take so long."""


class NotLifted(CannotTell):
    """The workers are out of the line for good, so all that they have not handled is queued."""


class DeliveryLimit:
    def __init__(self, testbed: Testbed, crew: Crew, evidence: Evidence) -> None:
        limit = evidence.behaviour.delivery_limit if testbed.setup.app_defaults else None
        if testbed.declared:
            limit = evidence.behaviour.visible_delivery_limit
        if isinstance(limit, Unknown):
            raise BadUsage(
                "--app-defaults needs the queue's delivery limit, and its policy cannot be read",
                "Check --api, and that the user has the management tag.",
            )
        # A consumer's own queue is drilled as it is: what its limit drops is a real loss.
        if limit is not None and limit < RETURNS_IN_A_ROUND and not testbed.declared:
            raise BadUsage(
                f"a policy sets a delivery limit of {limit}, which the drill's faults could use up",
                f"Drill in a vhost where it is {RETURNS_IN_A_ROUND} or more.",
            )
        self.returns = limit
        """How many returns a message survives. None if there is no limit, or it was lifted."""
        self.is_lifted = self._may_have_policy = False
        self.failure: NotLifted | None = None
        self._testbed, self._crew, self._queue = testbed, crew, evidence.queue

    async def lift_when_workers_stop(self) -> None:
        while self.returns is not None and not (self.failure or self._testbed.setup.worker):
            await asyncio.sleep(_BETWEEN_COUNTS)
            if self._crew.recent_returns >= self.returns / 2 and await self._is_line_empty():
                await self._lift()

    async def remove_policy(self) -> None:
        if self._may_have_policy:
            delete = self._testbed.survey.management.delete_policy
            with suppress(BrokerError):  # A leftover policy matches no other queue.
                await delete(self._queue.vhost, self._queue.name)

    async def _is_line_empty(self) -> bool:
        with suppress(BrokerError):
            async with reaching(self._testbed.broker, "sacctl drill") as gateway:
                for _ in range(_COUNTS):
                    await asyncio.sleep(_BETWEEN_COUNTS)
                    counts = await gateway.sure_counts(self._queue.name)
                    if counts.consumers or not counts.ready:
                        return False
                return True
        return False

    async def _lift(self) -> None:
        """Only one policy applies to a queue, so this one outranks and repeats the present one."""
        queue, present = self._queue, self._queue.policy or Policy("", 0, {})
        definition = present.definition | {"delivery-limit": NEVER_REACHED}
        policy = Policy(queue.name, max(LEAST_PRIORITY, present.priority + 1), definition)
        put = self._testbed.survey.management.set_policy
        self._may_have_policy = True
        try:
            await put(queue.vhost, f"^{re.escape(queue.name)}$", policy)
        except BrokerError as error:
            cause = "the workers stopped short of the delivery limit, and no policy could lift it"
            self.failure = NotLifted(f"{cause} ({error.cause})")
        else:
            self.returns, self.is_lifted = None, True
