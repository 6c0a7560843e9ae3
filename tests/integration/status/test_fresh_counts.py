"""How `wait --drained`, `delete` and `migrate` know that a quorum queue's counts are fresh."""

import asyncio
from collections import defaultdict
from itertools import pairwise

import pytest

from sacctl.rabbit.endpoints import Choices, resolve
from sacctl.status.survey import surveying

pytestmark = pytest.mark.each_version


def reports_seen(lab, for_drain, is_enough):
    """Each look's revision, with the count of ready messages that came with it."""
    broker = resolve(Choices(url=(lab.url,), api=(lab.env["SACCTL_API"],)), Choices())

    async def look():
        seen = []
        async with surveying(broker, "q", for_drain=for_drain) as survey:
            async for (now,) in survey.looks(60, thorough=False):
                seen.append((now.evidence.statistics.revision, now.evidence.statistics.ready))
                if is_enough(seen):
                    return seen
        raise AssertionError(seen)

    return asyncio.run(look())


def test_a_revision_stands_for_the_counts_that_come_with_it(lab):
    lab.declare("quorum")
    lab.load()
    seen = reports_seen(lab, True, lambda seen: len({ready for _, ready in seen} - {None}) > 3)
    counts = defaultdict(set)
    # A single look can catch the API between its updates of the two.
    for revision, ready in (one for one, other in pairwise(seen) if one == other):
        counts[revision].add(ready)
    counts.pop(None, None)
    assert len(counts) >= 2 and all(len(each) == 1 for each in counts.values()), counts


def test_counts_that_come_with_their_history_have_no_revision(lab):
    lab.declare("quorum")
    assert reports_seen(lab, False, lambda seen: seen[-1][1] == 0)[-1] == (None, 0)
