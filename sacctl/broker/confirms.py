"""Which published messages the broker has taken."""

from collections import deque


class Ledger:
    """Messages are numbered from 1 as sent. A position is the user's own number for one."""

    def __init__(self) -> None:
        self.confirmed = 0
        """How many messages, from the first on with no gap, are confirmed and routed."""
        self.reach = 0
        """The position of the last message that `confirmed` counts."""
        self._open: deque[int] = deque()
        self._verdicts: dict[int, bool] = {}

    @property
    def sent(self) -> int:
        return self.confirmed + len(self._open)

    @property
    def unanswered(self) -> int:
        return len(self._open) - len(self._verdicts)

    @property
    def pending(self) -> int:
        return len(self._open)

    def add(self, position: int) -> None:
        self._open.append(position)

    def answer(self, number: int, and_earlier: bool, taken: bool) -> None:
        """The first verdict stands: a returned message is acked afterwards, yet went nowhere."""
        verdicts = self._verdicts
        for each in range(self.confirmed + 1 if and_earlier else number, number + 1):
            if each > self.confirmed:
                verdicts.setdefault(each, taken)
        while verdicts.get(self.confirmed + 1):
            self.confirmed += 1
            del verdicts[self.confirmed]
            self.reach = self._open.popleft()

    def returned(self, position: int | None) -> None:
        """Mark a message as unroutable: the oldest open one, if its position is not known."""
        index = 0 if position is None else self._open.index(position)
        self._verdicts[self.confirmed + 1 + index] = False

    def positions(self, verdict: bool | None) -> list[int]:
        """The positions past `reach` that are taken (True), refused (False) or open (None)."""
        numbered = enumerate(self._open, self.confirmed + 1)
        return [position for number, position in numbered if self._verdicts.get(number) is verdict]


def as_ranges(positions: list[int]) -> str:
    """[1, 2, 3, 7] reads "1-3, 7"."""
    spans: list[list[int]] = []
    for position in positions:
        if spans and spans[-1][1] == position - 1:
            spans[-1][1] = position
        else:
            spans.append([position, position])
    return ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in spans)
