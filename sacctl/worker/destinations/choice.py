"""Which destination a worker's options ask for, and what that means for its rules."""

from sacctl.base.text import Say
from sacctl.host.output import Output
from sacctl.worker.destinations.command import CommandHandler
from sacctl.worker.destinations.destination import Destination, Report
from sacctl.worker.destinations.handlers import Handlers
from sacctl.worker.destinations.log import Log, RecordWriter
from sacctl.worker.destinations.stream import StreamHandler
from sacctl.worker.logic.rules import Rules, usual_prefetch
from sacctl.worker.options import Options

LARGEST_WRITE = 500


def open_destination(
    options: Options, writer: RecordWriter, report: Report, say: Say
) -> Destination:
    if options.post:
        from sacctl.worker.destinations.post import Post  # No other worker need load h11.

        return Post(options.post, options, report, say)
    if not options.command:
        return Log(writer)
    return Handlers(StreamHandler if options.stream else CommandHandler, options, report, say)


def rules_for(options: Options, output: Output) -> Rules:
    has_handler = options.has_handler
    return Rules(
        name=options.name,
        has_handler=has_handler,
        logs_attempts=has_handler and bool(output.sinks),
        takes_any_message=has_handler or options.drain or output.keeps_messages,
        batch=options.batch or (1 if has_handler or output.has_pipe else LARGEST_WRITE),
        batch_wait=options.batch_wait,
        prefetch=options.prefetch or usual_prefetch(options.parallel, options.batch, options.hold),
        key=options.key,
        hold=options.hold,
        timeout=options.timeout,
        retry_max=options.retry_max,
        max_attempts=options.max_attempts,
        park=options.park,
        max_parked=options.max_parked,
        takeover_delay=options.takeover_delay,
        idle_timeout=options.idle_timeout,
    )
