"""A cluster whose links are reset, so that it notices at once."""

import pytest

from tests.integration.harness import eventually, lines_of
from tests.integration.worker.test_fencing import TICKS, assert_no_overlap
from tests.integration.worker.test_split import declare_on, on_node

pytestmark = [pytest.mark.long, pytest.mark.broker(nodes=3)]


@pytest.fixture
def reset_node_2(lab, isolated):
    """The Mnesia store resets a link too, when a split heals just as one node has noticed it."""

    def reset(seconds):
        isolated.append(2)
        lab.evaluate(f"""
            [One, Two, Three] = lists:sort([node() | nodes()]),
            Mend = [Two, erlang:get_cookie()],
            persistent_term:put(mend, [[One, Three], erlang, set_cookie, Mend]),
            Later = [{seconds * 1000}, erlang, set_cookie, Mend],
            rpc:multicall([One, Three], timer, apply_after, Later),
            rpc:multicall([One, Three], erlang, set_cookie, [Two, wrong]),
            rpc:multicall([One, Three], erlang, disconnect_node, [Two]).""")

    yield reset
    # Restarted while it is still shut out, node 2 would go on alone.
    lab.evaluate("apply(rpc, multicall, persistent_term:get(mend)).")


@pytest.mark.parametrize("seconds", [2, 12], ids=["within-the-lease", "beyond-the-lease"])
@pytest.mark.rabbitmq(since="3.11")
def test_links_that_are_reset(lab, reset_node_2, seconds):
    declare_on(lab, 1, "quorum")
    lab.worker("old", *TICKS, env=on_node(lab, 2))
    lab.worker("new", *TICKS, env=on_node(lab, 1))
    lab.run("publish", "q", "--count", 3)
    eventually(lambda: lines_of(lab.folder / "ticks"))
    reset_node_2(seconds)
    if lab.version >= (4, 3) and seconds == 2:  # The queue waits for its consumer.
        eventually(lambda: len(lines_of(lab.folder / "ticks")) > 1200)
        assert set(lines_of(lab.folder / "ticks")) == {"old"}
    else:
        assert_no_overlap(lab)


@pytest.mark.rabbitmq(since="3.11")
def test_a_worker_that_starts_while_links_are_down_waits_for_the_old_one(lab, reset_node_2):
    declare_on(lab, 1, "quorum")
    lab.worker("old", *TICKS, env=on_node(lab, 2))
    lab.run("publish", "q", "--count", 3)
    eventually(lambda: lines_of(lab.folder / "ticks"))
    reset_node_2(4)
    lab.worker("new", *TICKS, env=on_node(lab, 1))
    ticks = eventually(lambda: len(seen := lines_of(lab.folder / "ticks")) > 1200 and seen)
    assert ticks == sorted(ticks, key=["old", "new"].index)


@pytest.mark.rabbitmq(before="3.11")
@pytest.mark.parametrize("successor_is_new", [False, True])
def test_work_goes_on_where_no_word_can_reach_the_old_worker(lab, reset_node_2, successor_is_new):
    declare_on(lab, 1, "quorum")
    lab.worker("old", *TICKS, env=on_node(lab, 2))
    lab.run("publish", "q", "--count", 3)
    eventually(lambda: lines_of(lab.folder / "ticks"))
    if successor_is_new:
        reset_node_2(4)
    lab.worker("new", *TICKS, env=on_node(lab, 1))
    if not successor_is_new:
        reset_node_2(2)
    eventually(lambda: "new" in lines_of(lab.folder / "ticks"))


def test_a_worker_that_has_left_a_dead_node_is_seen_to_vanish(lab, isolated):
    # Were it taken for unreachable, its successor would wait for a lease of over 20 s.
    timeout = {"consumer_disconnected_timeout": 30_000} if lab.version >= (4, 3) else {}
    lab.theirs("quorum", **timeout)
    urls = {"SACCTL_URL": ",".join(lab.sandbox.urls[1:])}
    old = lab.worker("old", "--heartbeat", 20, *TICKS, env=urls)
    isolated.append(2)
    lab.run("node", "kill", 2)
    old.wait_for("joined", times=2)
    lab.run("publish", "q", "--count", 3)
    eventually(lambda: lines_of(lab.folder / "ticks"))
    lab.worker("new", *TICKS, env=on_node(lab, 1))
    old.kill()
    eventually(lambda: "new" in lines_of(lab.folder / "ticks"), 20)
