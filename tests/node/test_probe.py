"""What the probe tells of a rank that has failed."""

from types import SimpleNamespace

from ftrun.worker.hook.probe import Probe


def test_the_collective_that_a_rank_failed_in_stays_in_its_pulses(monkeypatch):
    """gloo may count it as completed only later, and the agent forgets a wait when a count moves."""
    pulses, wait = [], {"group": "1", "sequence": 1, "operation": "broadcast"}
    probe = Probe(SimpleNamespace(send=pulses.append), -1, None, is_the_rank=True)
    probe._groups, probe._moved_at = [{"name": "1", "size": 3, "entered": 1}], float("-inf")
    monkeypatch.setattr(probe._torch, "groups", list)
    monkeypatch.setattr(probe, "_blocked", lambda has_failed: [wait] * has_failed)
    probe.report_failure()
    probe._report({})
    assert [pulse.get("blocked") for pulse in pulses] == [[wait], [wait]]
