"""A worker's options, in the terms that its state machine goes by."""

from sacctl.rabbit.protocol import Identity
from sacctl.worker.logic.options import Options

ME = Identity("me", "host", 1, "0" * 8)


def options_for(
    queue="q", identity=ME, has_handler=False, logs_attempts=False, park=False, **options
):
    return Options(
        queue,
        identity,
        command=("handler",) * has_handler,
        log="log" if logs_attempts else None,
        on_failure="park" if park else "stop",
        **{"drain": True, "output_has_pipe": True, "prefetch": 1} | options,
    )
