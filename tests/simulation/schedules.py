"""The two ways to make a history: from a seed, and from the head of a transcript."""

import random

from ftrun.rendezvous.protocol.records import JobConfig
from simulation import faults
from simulation.simulation import Simulation

END_OF_HEAD = "----"


def from_seed(seed, transcript=False):
    """A job of random size, and up to six random faults."""
    chance = random.Random(seed)
    most = chance.choice([1, 2, 2, 2, 3, 3, 3, 4, 4, chance.randint(5, 14)])
    config = JobConfig(
        min_nodes=chance.randint(1, most),
        max_nodes=most,
        node_multiple=2 if most % 2 == 0 and chance.random() < 0.15 else 1,
        checkpoints=chance.random() < 0.8,
        node_check=seed % 5 == 4,
    )
    takes_snapshots, only_store_faults = config.checkpoints and chance.random() < 0.3, chance.random() < 0.2
    sim = Simulation(chance, config, chance.randint(3, 10), takes_snapshots, only_store_faults, transcript)
    sim.log(f"{sim.epochs} epochs, {'with' if takes_snapshots else 'without'} snapshots; {config}")
    for _ in range(most + chance.choice([0, 0, 1, 2])):
        sim.after(chance.uniform(0, 2), sim.add_host)
    sim.after(chance.uniform(3, 15), _strike, sim, chance.randint(1, 6))
    return sim


def _strike(sim, faults_left):
    chance, living = sim.chance, [host for host in sim.hosts if host.is_alive]
    if not living or sim.judge.verdicts:
        return
    choices = faults.OF_THE_STORE + (() if sim.only_store_faults else (*faults.OTHERS * 2, faults.ftctl_stop))
    choices += (faults.cut_data_path,) * 6 * (sim.config.node_check and not sim.only_store_faults)
    for_s = chance.choice([1, 5, 15, 40])
    faults.strike(chance.choice(choices), sim, chance.choice(living), for_s)
    if faults_left == 1:
        return
    if sim.only_store_faults or chance.random() < 0.5:
        sim.after(chance.uniform(0, 15) + for_s * sim.only_store_faults, _strike, sim, faults_left - 1)
    else:  # the next one aims at a phase of the recovery
        phase, delay_s = chance.choice(["stopping", "gathering", "running"]), chance.choice([0, 0.005, 0.05, 2])
        sim.on_phase[phase] = lambda: sim.after(delay_s * chance.random(), _strike, sim, faults_left - 1)


class NoChance:
    """So that a transcript changes only when the protocol does."""

    def uniform(self, low, high):
        return (low + high) / 2

    def randint(self, low, high):
        return low

    def choice(self, options):
        return options[0]

    def sample(self, options, count):
        return options[:count]


def from_head(text):
    """Reads `job nnodes=A:B hosts=N epochs=N [snapshots] [node-check]`, then lines of `at T FAULT NODE [FOR_S]`."""
    rows = [row.split() for row in text.partition(END_OF_HEAD)[0].splitlines() if row and not row.startswith("#")]
    job = dict(word.partition("=")[::2] for word in rows[0][1:])
    least, most = map(int, job["nnodes"].split(":"))
    config = JobConfig(min_nodes=least, max_nodes=most, checkpoints=True, node_check="node-check" in job)
    sim = Simulation(NoChance(), config, int(job["epochs"]), "snapshots" in job, transcript=True)
    for index in range(int(job["hosts"])):
        sim.after(index / 10, sim.add_host)

    def strike(name, node, for_s="0"):
        faults.strike(faults.BY_NAME[name], sim, sim.hosts[int(node[1:])], int(for_s))

    for _, at, *fault in rows[1:]:
        sim.after(float(at), strike, *fault)
    return sim


def replayed(text):
    """The transcript's head, followed by what happens today."""
    rows = from_head(text).run().transcript
    return f"{text.partition(END_OF_HEAD)[0]}{END_OF_HEAD}\n" + "".join(f"{row}\n" for row in rows)
