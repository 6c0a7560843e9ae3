"""Arguments in, text out."""

import gc


def _postpone_first_collection() -> None:
    """What imports create all stays, and searching it for garbage takes a tenth of a short run."""
    usual = gc.get_threshold()

    def restore(phase: str, details: dict[str, int]) -> None:
        gc.set_threshold(*usual)
        gc.callbacks.remove(restore)

    gc.set_threshold(100_000)
    gc.callbacks.append(restore)


_postpone_first_collection()
