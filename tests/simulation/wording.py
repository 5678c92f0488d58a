"""The sentences of a transcript."""

from ftrun.rendezvous.protocol.inputs import Clear, Join, Knock, Launch

LEGEND = "n0, n1... are the nodes, and e1, e2... the checkpoints of each epoch; times are in seconds"

FAULTS = {
    "outage": "the store is down for {for_s} s",
    "leases_vanish": "all leases vanish",
    "suspend_job": "every node is suspended for {for_s} s",
    "uncertain_writes": "for {for_s} s, writes may land late or never",
    "slow_watches": "for {for_s} s, messages take up to a second",
    "wipe": "if the job is at rest, the store comes back empty after {for_s} s",
    "crash": "a rank crashes on {node}, if it has one",
    "crash_while_saving": "a rank crashes on {node} in the middle of a save, if it trains",
    "die": "{node} dies",
    "pause": "{node} is frozen for {for_s} s",
    "cut": "{node} is cut off from the store for {for_s} s",
    "cut_world": "every node with ranks is cut off from the store for 5 x {for_s} s",
    "arrive": "one more node arrives",
    "terminate": "{node} gets SIGTERM",
    "break_gpu": "a GPU breaks on {node}",
    "lagging_mount": "{node} sees files {for_s} s late from now on",
    "lose_mount": "{node} loses its mount",
}


def of_action(action):
    match action:
        case Knock():
            return "knocks"
        case Join():
            return "joins the job"
        case Launch(plan, _):
            return f"launches its ranks of generation {plan.generation}"
        case Clear(generation, cause):
            return f"ends its ranks of generation {generation}" if cause else "gets ready"


def of_write(before, plan, seats):
    if before is None or before.job != plan.job:
        return "founds the job" if plan.generation < 0 else f"writes the job back at generation {plan.generation}"
    news = []
    if (plan.phase, plan.generation) != (before.phase, before.generation):
        news.append(f"{plan.phase}, generation {plan.generation}" if plan.generation >= 0 else plan.phase)
        if plan.phase == "running":
            news.append(f"on {' '.join(seats)}, from {plan.checkpoint.name if plan.checkpoint else 'the start'}")
    changes = {
        "cause": lambda cause: cause.summary,
        "silent": lambda cause: f"unless its ranks still train, {cause.summary}",
        "request": lambda request: f"{request.kind} {'after a checkpoint' if request.after_checkpoint else 'now'}",
        "settlement": lambda order: f"set aside all after {order.keep or 'the start'}",
        "departures": lambda departures: f"{departures[-1].node} may leave",
        "admissions": lambda _: "an answer to a knock",
        "waiting": str,
        "note": lambda note: " ".join(note.split()),
    }
    for field, words in changes.items():
        if (value := getattr(plan, field)) and value != getattr(before, field):
            news.append(words(value))
    if before.silent and not plan.silent and plan.phase == "running":
        news.append("nobody is silent")
    return f"writes: {'; '.join(news) or 'that its last news no longer holds'}"
