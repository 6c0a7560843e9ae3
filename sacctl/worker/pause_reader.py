"""Reads the marker of a pause for a worker, and removes one whose time is up."""

from contextlib import suppress

from sacctl.base.errors import Forbidden, SacctlError, Unknown
from sacctl.broker.gateway import Gateway
from sacctl.broker.link import Link
from sacctl.broker.markers import has_marker, read_pause, remove_marker
from sacctl.host.clock import unix_time
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.queues import Queue
from sacctl.worker.logic.actions import LookForPause
from sacctl.worker.logic.events import PauseSeen
from sacctl.worker.logic.options import Options


class PauseReader:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._gateway: Gateway | None = None

    async def look(self, link: Link, queue: Queue, action: LookForPause) -> PauseSeen:
        if self._gateway is None or self._gateway.link is not link:
            self._gateway = Gateway.over(link)
        try:
            return PauseSeen(action.tag, action.number, *await self._read(self._gateway, queue))
        except SacctlError as failure:
            return PauseSeen(action.tag, action.number, None, failure.cause)

    async def _read(self, gateway: Gateway, queue: Queue) -> tuple[bool, str]:
        is_marked = await has_marker(gateway, Marker.PAUSED, queue.name)
        if isinstance(is_marked, Unknown):
            # A worker that is set up to do without the API would otherwise wait for ever. It has
            # no control channel either, so `pause` refuses while it is there.
            if self._options.assume_sac or queue.is_read_over_amqp:
                return False, ""
            raise is_marked.error
        if not is_marked:
            return False, ""
        pause = await read_pause(gateway, queue.name)
        if isinstance(pause, Unknown) or pause is None:
            return True, ", and only the management API could show until when"
        if not pause.is_over(unix_time()):
            return True, f" {pause.description}"
        with suppress(Forbidden):
            await remove_marker(gateway.link, Marker.PAUSED, queue.name)
        return False, ""
