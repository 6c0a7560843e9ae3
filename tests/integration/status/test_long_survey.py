"""A survey that goes on, as for `wait` and `status --watch`: what it remembers, and forgets."""

import asyncio
import gc
import json
from itertools import count

import pytest

from sacctl.rabbit.endpoints import Choices, resolve
from sacctl.rabbit.queues import Selection
from sacctl.status.survey import surveying
from tests.integration.broker.test_api_trouble import through
from tests.integration.harness import SAC, unique

pytestmark = pytest.mark.any_version


def slow_to_list_connections(lab, empty_listings):
    """An API whose names cannot show whether it is of the same cluster as AMQP."""
    listings = count(1)
    overview = lab.api("GET", "overview") | {"cluster_name": "another@node"}

    def meddle(path):
        if path.startswith("/api/overview"):
            return 200, json.dumps(overview).encode()
        is_hidden = "client_properties.mark" in path and next(listings) <= empty_listings
        return (200, b"[]") if is_hidden or path.startswith("/api/vhosts?") else path

    return through(lab, meddle)


def test_one_slow_listing_does_not_make_two_brokers_of_one(lab):
    lab.declare()
    # One wait for the connection takes 13 listings at most.
    lab.run("wait", "q", "--drained", env=slow_to_list_connections(lab, 14))


@pytest.mark.parametrize(
    "command", [("wait", "q", "--drained", "--timeout", "1s"), ("migrate", "q", "new", "--yes")]
)
def test_an_api_that_never_lists_the_connection_is_doubted_and_not_used(lab, command):
    lab.declare()
    done = lab.run(*command, env=slow_to_list_connections(lab, 10**6), code=3)
    assert "may lead to different brokers" in done.stderr


def texts_kept_by(root):
    """All that its own attributes lead to, short of classes and other libraries' objects."""
    seen, found, waiting = set(), set(), [root]
    while waiting:
        each = waiting.pop()
        if isinstance(each, str):
            found.add(each)
        elif id(each) not in seen and (
            isinstance(each, dict | list | set | frozenset | tuple)
            or type(each).__module__.startswith("sacctl.")
        ):
            seen.add(id(each))
            waiting += [*gc.get_referents(each), *(each if isinstance(each, dict) else ())]
    return found


def test_what_has_gone_is_forgotten(lab):
    vhost = unique("gone-vhost")
    lab.api("PUT", "vhosts", vhost)
    lab.api("PUT", "permissions", vhost, "guest", configure=".*", write=".*", read=".*")
    lab.api("PUT", "queues", vhost, "long-1", durable=True, arguments=SAC)
    for name in "long-2", "long-gone", "long-unread":
        lab.theirs("classic", name)
    consumer = lab.plain("theirs", queue="long-2", name="gone-connection")
    api = through(lab, lambda path: (500, b"") if "/long-unread?" in path else path)["SACCTL_API"]
    broker = resolve(Choices(url=(lab.url,), api=(api,)), Choices())
    gone = {vhost, "long-gone", "long-unread", "gone-connection", "long-forbidden"}

    async def until(survey, is_reached):
        async for _ in survey.looks(15):
            if is_reached(kept := gone & texts_kept_by(survey)):
                break
        return kept

    async def watch():
        async with surveying(broker, Selection((), ("long-*",), True)) as survey:
            assert await until(survey, lambda kept: len(kept) == 4) == gone - {"long-forbidden"}
            survey.amqp()._left_alone["long-forbidden"] = 0
            consumer.kill()
            lab.api("DELETE", "vhosts", vhost)
            for name in "long-gone", "long-unread":
                lab.api("DELETE", "queues", lab.vhost, name)
            assert await until(survey, lambda kept: not kept) == set()

    asyncio.run(watch())
