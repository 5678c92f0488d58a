"""Naming a bad node from trials in pairs."""

import itertools
import random

import pytest

from ftrun.rendezvous.protocol import pairing, records
from ftrun.rendezvous.protocol.decide import decide
from ftrun.rendezvous.protocol.inputs import Observations, Timing, View
from ftrun.rendezvous.protocol.records import JobConfig, Member, Plan, Trial


def search(count, outcome):
    """`outcome` gives a trial's fields, from the node, its group and the round."""
    nodes = [f"n{index:02}" for index in range(count)]
    trials, number = {node: [] for node in nodes}, 0
    while groups := pairing.next_groups(
        nodes, found := pairing.judge(trials, {n: n for n in nodes}, False), number + 1
    ):
        number += 1
        assert len({node for group in groups for node in group}) == sum(map(len, groups))
        for group in groups:
            for node in group:
                fields = {"compute_s": 0.001, "exchange_s": 0.004} | outcome(node, group, number)
                trials[node].append(Trial(round=number, group=group, **fields))
    return found, number


FAULTS = {
    "no result": lambda bad, node, group: {"error": "no result"} if bad in group else {},
    "an all-reduce takes 400 ms": lambda bad, node, group: {"exchange_s": 0.4} if bad in group else {},
    "a matrix product takes 90 ms": lambda bad, node, group: {"compute_s": 0.09} if bad == node else {},
}


@pytest.mark.parametrize("words", FAULTS)
@pytest.mark.parametrize("count", [4, 5, 6, 7, 16])
def test_one_bad_node_is_named_and_no_other(count, words):
    for bad in (f"n{index:02}" for index in range(count)):
        found, rounds = search(count, lambda node, group, _, bad=bad: FAULTS[words](bad, node, group))
        assert list(found.guilty) == [bad] and words in found.guilty[bad]
        assert len(found.sound) == count - 1 and rounds <= (3 if count == 5 else 2)


@pytest.mark.parametrize("bad", ["n00", "n01", "n02"])
def test_three_nodes_are_enough(bad):
    found, _ = search(3, lambda node, group, _: FAULTS["no result"](bad, node, group))
    assert list(found.guilty) == [bad]


def test_of_two_nodes_only_one_that_computes_wrongly_can_be_named():
    assert search(2, lambda *_: {"error": "no result"})[0].guilty == {}
    found, _ = search(2, lambda node, *_: {"error": "wrong", "is_own": node == "n01"})
    assert list(found.guilty) == ["n01"]


@pytest.mark.parametrize("count", [2, 3, 4, 9])
def test_healthy_nodes_take_one_round(count):
    found, rounds = search(count, lambda *_: {})
    assert (len(found.sound), found.guilty, rounds) == (count, {}, 1)


def test_a_fault_that_all_share_names_nobody():
    found, rounds = search(8, lambda *_: {"error": "no such interface"})
    assert (found.guilty, found.problem, rounds) == ({}, "no such interface", 2)


def test_a_passing_fault_followed_by_a_load_on_all_names_nobody():
    found, _ = search(8, lambda node, group, number: {"exchange_s": 0.4} if "n03" in group or number > 1 else {})
    assert found.guilty == {} and len(found.sound) == 8


def test_a_node_whose_partner_never_reports_is_not_named():
    failed = [Trial(round=number, group=("a", other), error="no result") for number, other in ((1, "x"), (2, "b"))]
    worked = [Trial(round=1, group=("b", "c"))]
    trials = {"a": failed, "b": [*worked, failed[1]], "c": worked}
    assert pairing.judge(trials, {node: node for node in trials}, False).guilty == {}


def test_one_node_that_has_lost_its_gpus_does_not_move_the_others_trials_to_cpus():
    config = JobConfig(min_nodes=3, max_nodes=3, node_check=True)
    ready = {"address": "", "config": config, "job": "j", "stage": "ready"}
    members = {
        name: Member(id=name, node=name, tester=records.TesterOffer(gpus=gpus, port=1), **ready)
        for name, gpus in zip("abc", (8, 0, 8), strict=True)
    }
    view = View(version=7, plan=Plan(job="j", config=config), seat_known=True, members=members, roster={})
    trials = decide(view, members["a"], Observations(), Timing(), 0, {}).for_plan.plan.trials
    assert trials.on_gpus and [group.members for group in trials.groups] == [("a", "c")]


def test_whatever_nodes_are_bad_a_sound_one_is_never_named():
    chance = random.Random(0)
    for _ in range(300):
        count = chance.randint(2, 12)
        bad = {f"n{index:02}" for index in chance.sample(range(count), chance.randint(1, count))}
        found, _ = search(count, lambda node, group, _, bad=bad: {"error": "no result"} if bad & set(group) else {})
        assert found.guilty.keys() <= bad and not found.sound & bad


@pytest.mark.parametrize("count", [4, 5, 6, 9])
def test_a_partner_that_goes_bad_after_it_has_passed_gets_no_sound_node_named(count):
    nodes = [f"n{index:02}" for index in range(count)]
    for first, second in itertools.permutations(nodes, 2):

        def outcome(node, group, number, first=first, second=second):
            return {"error": "no result"} if first in group or (second in group and number > 1) else {}

        assert search(count, outcome)[0].guilty.keys() - {second} == {first}
