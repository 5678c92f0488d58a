"""Finding a bad node by trials in pairs: one that fails is tried again with a partner that has worked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ftrun.node.trials.messages import Order, Result
from ftrun.rendezvous.protocol.records import TesterOffer, Trial, TrialGroup, line

Group = tuple[str, ...]

MAX_ROUNDS = 4  # two are enough for one bad node among an even number
FAR_SLOWER = 5
_NOISE_S = {False: 0.05, True: 0.005}  # on CPUs, on GPUs


@dataclass
class Findings:
    """What the trials so far have shown. `tried` has the groups that have finished a trial."""

    sound: set[str] = field(default_factory=set)
    guilty: dict[str, str] = field(default_factory=dict)  # with the reason
    tried: set[Group] = field(default_factory=set)
    problem: str = ""  # the first that any group had

    def unproven(self, nodes: Sequence[str]) -> list[str]:
        return [node for node in nodes if node not in self.sound and node not in self.guilty]


def meeting_of(offers: Mapping[str, TesterOffer], address: str, on_gpus: bool) -> TrialGroup:
    """How the nodes that made these offers run a trial together. They meet on the first, which is at `address`."""
    return TrialGroup(
        members=tuple(offers),
        ranks=tuple(offer.gpus if on_gpus else 1 for offer in offers.values()),
        address=address,
        port=next(iter(offers.values())).port,
    )


def order_for(node: str, group: TrialGroup, host: str, on_gpus: bool, timeout_s: float) -> Order:
    """What one node of the group tells its tester. `host` is the group's address in a form that this node can use."""
    place = group.members.index(node)
    return Order(
        host=host,
        port=group.port,
        first_rank=sum(group.ranks[:place]),
        ranks=group.ranks[place],
        size=sum(group.ranks),
        on_gpus=on_gpus,
        timeout_s=timeout_s,
    )


def trial_of(result: Result, number: int, group: Group, generation: int = -1) -> Trial:
    return Trial(
        generation=generation,
        round=number,
        group=group,
        error=line(result.error),
        is_own=result.is_own,
        compute_s=result.compute_s,
        exchange_s=result.exchange_s,
    )


def judge(
    trials: Mapping[str, Sequence[Trial]], names: Mapping[str, str], on_gpus: bool, stuck: Collection[str] = ()
) -> Findings:
    """Sort the nodes into sound and guilty, by all of their trials so far.

    A node that computes a wrong product is guilty at once. Otherwise it must have failed in two groups whose other
    nodes have passed elsewhere, because one failure could be the fault of a partner that has gone bad since. One
    failure is enough only for the nodes whose test is `stuck`, as they cannot be tried again.
    """
    found, failures = Findings(), defaultdict[str, list[tuple[Group, str]]](list)
    for group, problem in _problems(trials, _NOISE_S[on_gpus]):
        found.tried.add(group)
        found.problem = found.problem or problem
        for node in group:
            if problem:
                failures[node].append((group, problem))
            else:
                found.sound.add(node)
    for node, own in trials.items():
        if error := next((trial.error for trial in own if trial.is_own), ""):
            found.guilty[node] = f"it computes wrongly ({error})"
    found.sound -= found.guilty.keys()
    for node in found.unproven(list(failures)):
        reasons = {
            group: f"it fails with {names[partners[0]]}, which works with others ({problem})"
            for group, problem in failures[node]
            if found.sound.issuperset(partners := [other for other in group if other != node])
        }
        if len(reasons) >= (1 if node in stuck else 2):
            found.guilty[node] = list(reasons.values())[-1]
    return found


def _problems(trials: Mapping[str, Sequence[Trial]], noise_s: float) -> Iterator[tuple[Group, str]]:
    """Yield each group that has finished a trial, with its problem, or "" if it passed.

    A group counts only if all its nodes have reported. A node that has gone proves nothing about its partner.
    """
    reports = defaultdict[tuple[int, Group], list[Trial]](list)
    for trial in (trial for own in trials.values() for trial in own):
        reports[trial.round, trial.group].append(trial)
    done = [group for (_, nodes), group in sorted(reports.items()) if len(group) == len(nodes)]
    timed = [group for group in done if not any(trial.error for trial in group)]
    usual = {}
    for number in {group[0].round for group in timed}:
        # Within one round if possible, so that a load on the whole cluster makes nobody look slow.
        peers = [group for group in timed if group[0].round == number]
        peers = peers if len(peers) > 1 else timed
        exchanges_s = [max(trial.exchange_s for trial in group) for group in peers]
        usual[number] = (
            _lower_quartile([trial.compute_s for group in peers for trial in group]),
            _lower_quartile(exchanges_s),
        )
    for group in done:
        error = next((trial.error for trial in group if trial.error), "")
        yield group[0].group, error or _slowness(group, *usual[group[0].round], noise_s)


def _lower_quartile(times_s: Sequence[float]) -> float:
    """The lower quartile, which stands for the time of a healthy node."""
    return sorted(times_s)[(len(times_s) - 1) // 4]


def _slowness(group: Sequence[Trial], compute_s: float, exchange_s: float, noise_s: float) -> str:
    for what, took_s, usual_s in (
        ("a matrix product", max(trial.compute_s for trial in group), compute_s),
        ("an all-reduce", max(trial.exchange_s for trial in group), exchange_s),
    ):
        if took_s > FAR_SLOWER * usual_s + noise_s:
            return f"{what} takes {took_s * 1000:.0f} ms, and {usual_s * 1000:.1f} ms elsewhere"
    return ""


def next_groups(nodes: Sequence[str], found: Findings, number: int) -> list[Group]:
    """The groups to try in round `number`, which counts from 1. An empty list ends the search."""
    unproven, sound = found.unproven(nodes), [node for node in nodes if node in found.sound]
    if number > MAX_ROUNDS or not unproven or len(nodes) < 2:
        return []
    if number == 1:
        pairs = _pairs(nodes)
        return [*pairs[:-1], tuple(sorted(nodes[2 * len(pairs) - 2 :]))]  # with an odd count, the last has three
    sound, groups, rest = _rotated(sound, number), [], []
    for node in unproven:
        if partner := next((other for other in sound if tuple(sorted((node, other))) not in found.tried), None):
            sound.remove(partner)
            groups.append(tuple(sorted((node, partner))))
        else:
            rest.append(node)
    groups += _pairs(_rotated(rest, number - 1), found.tried)
    return groups and groups + _pairs(sound)  # the sound ones show what time is usual


def _rotated(nodes: list[str], by: int) -> list[str]:
    by %= len(nodes) or 1
    return nodes[by:] + nodes[:by]


def _pairs(nodes: Sequence[str], but: Collection[Group] = ()) -> list[Group]:
    pairs = (tuple(sorted(pair)) for pair in zip(nodes[::2], nodes[1::2], strict=False))
    return [pair for pair in pairs if pair not in but]
