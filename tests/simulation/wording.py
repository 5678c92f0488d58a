"""The sentences of a transcript. n0, n1... are the nodes, and e1, e2... the checkpoints of each epoch."""

from ftrun.rendezvous.protocol.actions import Join, Knock, Launch, Teardown


def of_action(action):
    match action:
        case Knock():
            return "knocks"
        case Join():
            return "joins the job"
        case Launch():
            return f"launches generation {action.plan.generation}"
        case Teardown():
            return f"ends its ranks: {action.reason}" if action.cause else "gets ready"


def of_write(before, plan, seats, reason):
    if before is None or before.job != plan.job:
        return "founds the job" if plan.generation < 0 else f"writes the job back at generation {plan.generation}"
    news = []
    if (plan.phase, plan.generation) != (before.phase, before.generation):
        is_start = plan.phase == "running"
        news.append(plan.phase.upper() + (f" generation {plan.generation} on {' '.join(seats)}" if is_start else ""))
    changes = {
        "cause": lambda cause: cause.summary,
        "silent": lambda cause: f"unless its ranks still train, {cause.summary}",
        "request": lambda request: f"{request.kind} {'after a checkpoint' if request.after_checkpoint else 'now'}",
        "settlement": lambda order: "save the snapshots" if order.persist else f"keep {order.keep or 'nothing'}",
        "departures": lambda departures: f"{departures[-1].node} may leave",
        "trials": lambda trials: "trials of " + ", ".join("+".join(group.members) for group in trials.groups),
        "suspects": lambda suspects: f"{suspects[0].node} is at fault: {suspects[0].reason}",
        "note": lambda note: note.splitlines()[0],
    }
    for field, words in changes.items():
        if (value := getattr(plan, field)) and value != getattr(before, field):
            news.append(words(value))
    text = "; ".join(dict.fromkeys(news))
    return f"writes {text} ({reason})" if text and reason not in news else f"writes: {text or reason}"
