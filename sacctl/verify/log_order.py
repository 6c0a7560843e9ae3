"""Which way a collected log runs, and whether its order can be trusted."""

from itertools import pairwise

from sacctl.verify.history import History, Lane, OtherOrder


def settle_order(history: History, path: str, is_array: bool, names_consumers: bool) -> None:
    """Reverse a file that is newest first, and note any other order that it may have."""
    lanes = [lane for lane in history.lanes if lane.file == path]
    rises = sum(a < b for lane in lanes for a, b in pairwise(lane.finished))
    falls = sum(a > b for lane in lanes for a, b in pairwise(lane.finished))
    # One step back alone may be a clock that was set, but downloads are often newest first.
    if falls > rises and (falls > 1 or is_array):
        for lane in lanes:
            history.replace(_backwards(lane))
    elif is_array and not rises:
        cause = f"the times in {path} are all equal, so it may be newest first"
        for lane in lanes:
            history.other_orders.append(
                OtherOrder(_backwards(lane), f"{cause}. Give --time a finer field")
            )
    for lane in [lane for lane in history.lanes if lane.file == path]:
        steps = enumerate(pairwise(lane.finished), 1)
        if row := next((row for row, (a, b) in steps if a > b), None):
            advice = (
                "Sort the file, or mend the clock"
                if names_consumers
                else "If it holds several consumers, use --consumer or `kubectl logs --prefix`"
            )
            cause = f"the time steps back at {path}:{lane.line[row]}, and the verdict depends on it"
            by_time = lane.with_rows(sorted(range(len(lane.line)), key=lane.finished.__getitem__))
            history.other_orders.append(OtherOrder(by_time, f"{cause}. {advice}", names_consumers))


def _backwards(lane: Lane) -> Lane:
    return lane.with_rows(range(len(lane.line))[::-1])
