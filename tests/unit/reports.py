"""A worker's answer, for the tests of what is made of it."""

from sacctl.rabbit.protocol import Report


def report_of(worker, seats, group=None, prefetch=1, **more):
    plain = {"rank": 0, "peer": None, "assumes_sac": False, "finished": {}, "key": ""}
    plain |= {"at_limit": [], "connected_ago": None, "trouble": None, "holds": False}
    plain |= {"kept_out": [], "own_prefetch": prefetch}
    return Report(worker=worker, seats=seats, group=group, prefetch=prefetch, **plain | more)
