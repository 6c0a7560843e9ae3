import json
from collections.abc import Iterator

from sacctl.base.errors import AnswerIsNo, BadUsage
from sacctl.base.options import option
from sacctl.base.text import Dialogue, counted
from sacctl.cli.connection import with_broker
from sacctl.cli.options import DRY_RUN, JSON, YES, with_selection
from sacctl.cli.parsing import with_group
from sacctl.cli.terminal import asking_unless, may_go_on, run, say, show, show_json
from sacctl.lifecycle.fix import FIXABLE, Fixer, Plan
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.queues import Queue, Selection
from sacctl.status.logic.limits import Limits, require_code

_EFFECTS = {
    "delivery-limit": "lift the delivery limit",
    "message-ttl": "let messages wait with no TTL",
    "queue-expires": "keep the queue when it has no consumer",
    "length-limit": "refuse new messages when the queue is full",
    "delayed-retry": "turn delayed retry off",
    "stale-policy": "copy your own policy anew",
}


@with_broker
@with_selection
@with_group("limits", Limits, without=("min_standbys", "max_backlog", "stuck_after"))
def fix(
    broker: Broker,
    selection: Selection,
    only: tuple[str, ...] = option(
        (),
        "Fix the finding with this code. Repeat it for several.  [default: delivery-limit]",
        metavar="CODE",
        autocompletion=lambda: sorted(FIXABLE),
    ),
    dry_run: bool = DRY_RUN,
    yes: bool = YES,
    as_json: bool = JSON,
    *,
    limits: Limits,
) -> None:
    """Lift delivery limits, or apply other fixes that are policies.

    With no QUEUE, it looks at every SAC queue.

    \b
    Examples:
      sacctl fix
      sacctl fix --match 'billing.*' --ignore delivery-limit:billing.retries --yes
      sacctl fix orders --only message-ttl --only length-limit --dry-run
    """
    from sacctl.broker.gateway import LONG_PATIENCE, Gateway

    for code in only:
        require_code(code, "--only")
        if code not in FIXABLE:
            cause = f"no policy can fix the finding '{code}'"
            raise BadUsage(
                cause, f"`sacctl status` prints its fix. --only takes: {', '.join(FIXABLE)}"
            )
    user, tell = Dialogue(say, asking_unless(yes, dry_run)), say if as_json else show
    limits = limits.with_profile(broker)

    async def go() -> Plan:
        fixer = Fixer(
            Gateway(broker).management(LONG_PATIENCE), broker.vhost, selection, only, limits
        )
        plan = await fixer.plan()
        tell(*_plan_lines(plan, only, selection.all_vhosts))
        if plan.policies and await may_go_on(user, dry_run, tell):
            if user.confirm:
                await fixer.require_same(plan)
            await fixer.apply(plan)
            tell(f"Fixed {counted(sum(bool(each.fixable) for each in plan.cases), 'queue')}.")
        return plan

    plan = run(go())
    if as_json:
        show_json({"dry_run": dry_run, "queues": list(_documents(plan))})
    if left := [(each.queue, finding) for each in plan.cases for finding in each.left]:
        raise AnswerIsNo(
            f"no policy can fix {counted(len(left), 'finding')}",
            *(f"{queue.name}: {finding.code}: {finding.fix}" for queue, finding in left),
        )


def _plan_lines(plan: Plan, only: tuple[str, ...], with_vhosts: bool) -> Iterator[str]:
    def names(queues: list[Queue]) -> str:
        return ", ".join(each.name + f" in {each.vhost}" * with_vhosts for each in queues)

    if not plan.cases:
        codes = " or ".join(only or ["delivery-limit"])
        yield f"There is no finding {codes} to fix on {counted(plan.selected, 'queue')}."
    for code, effect in _EFFECTS.items():
        if queues := [c.queue for c in plan.cases if any(f.code == code for f in c.fixable)]:
            yield f"Plan: {effect}, on {counted(len(queues), 'queue')}."
    for policy, queues in plan.policies:
        yield f"  {names(queues)}"
        yield f"    by the policy '{policy.name}': {json.dumps(policy.definition)}"
    if queues := [each.queue for each in plan.cases if each.stops_dead_lettering]:
        yield f"These will stop dead-lettering messages for that reason: {names(queues)}"
        yield "To leave one out, add --ignore CODE:QUEUE."


def _documents(plan: Plan) -> Iterator[dict[str, object]]:
    policies = {(q.vhost, q.name): policy for policy, queues in plan.policies for q in queues}
    for case in plan.cases:
        yield {
            "name": case.queue.name,
            "vhost": case.queue.vhost,
            "fixed": [each.code for each in case.fixable],
            "left": case.left,
            "stops_dead_lettering": case.stops_dead_lettering,
            "policy": policies.get((case.queue.vhost, case.queue.name)),
        }
