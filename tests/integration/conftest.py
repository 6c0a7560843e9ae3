from collections import defaultdict
from contextlib import closing, suppress

import pytest

from sacctl.base.errors import Unreachable
from tests.integration.harness import Lab, Sandbox, installed_version, parse_version

SLOW = "test_drill", "test_failover", "test_findings", "test_large_groups", "test_sandbox"


def pytest_itemcollected(item):
    """A test that depends on the version is about a fact of the broker."""
    if item.get_closest_marker("rabbitmq") or "version" in item.function.__code__.co_names:
        item.add_marker(pytest.mark.each_version)


def pytest_collection_modifyitems(config, items):
    # With no RabbitMQ nothing is left out, and each test that needs one fails.
    with suppress(Unreachable):
        config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
        items[:] = filter(applies, items)
    for item in items:
        if any(mark.name == "broker" for mark in item.own_markers):
            raise pytest.UsageError(f"{item.nodeid}: put `broker` in the module's pytestmark")
        if item.get_closest_marker("long") and not item.get_closest_marker("timeout"):
            # Several clusters share the cores, and then a node can take a minute to start.
            item.add_marker(pytest.mark.timeout(600))
        if has_own_broker(item):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    items[:] = in_running_order(items)


def in_running_order(items):
    """What takes long starts early, so that nothing is left to run alone at the end.

    The modules are mixed, so that those which need much CPU overlap with those which wait.
    """
    modules = defaultdict(list)
    for item in items:
        modules[item.path].append(item)

    def start(item):
        if item.get_closest_marker("xdist_group"):
            return -1
        if item.get_closest_marker("long"):
            return 0
        siblings = modules[item.path]
        return siblings.index(item) / len(siblings) * (0.7 if item.path.stem in SLOW else 1)

    return sorted(items, key=start)


def applies(item):
    def is_within(since="0", before="999"):
        return parse_version(since) <= installed_version() < parse_version(before)

    return all(is_within(*mark.args, **mark.kwargs) for mark in item.iter_markers("rabbitmq"))


def has_own_broker(item):
    """Such a module stays in one process. Other tests go to whichever process is free."""
    return bool(item.get_closest_marker("broker")) or hasattr(item.module, "sandbox")


@pytest.fixture(scope="session")
def shared_sandbox():
    """Each test process has its own, so a test may restart it."""
    with closing(Sandbox()) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def sandbox(request):
    if mark := request.node.get_closest_marker("broker"):
        with closing(Sandbox.set_up(*mark.args, **mark.kwargs)) as sandbox:
            yield sandbox
    else:
        yield request.getfixturevalue("shared_sandbox")


@pytest.fixture
def lab(sandbox, tmp_path):
    with closing(Lab(sandbox, tmp_path)) as lab:
        yield lab


@pytest.fixture(params=["classic", "quorum"])
def kind(request):
    return request.param


@pytest.fixture
def isolated(lab):
    """The nodes that a test has cut off, to be restored after it."""
    nodes = []
    yield nodes
    if nodes:
        lab.restore(*nodes)
