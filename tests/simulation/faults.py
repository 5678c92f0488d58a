"""What can befall a job. Each fault's first line is its sentence in a transcript."""

from ftrun.rendezvous.protocol.events import Leaving
from ftrun.rendezvous.protocol.records import EndRequest


def strike(fault, sim, host, for_s):
    sim.log(f"FAULT: {fault.__doc__.splitlines()[0].format(node=host.id, for_s=for_s)}")
    fault(sim, host, for_s)


def outage(sim, host, for_s):
    """the store is down for {for_s} s"""

    def back():
        sim.store.is_up = True
        for other in sim.hosts:
            other.connection.lose()  # a restart gives every lease its full time again
            other.later(sim.chance.uniform(0, 2), other.connection.reconnect)

    if sim.store.is_up:
        sim.store.is_up = False
        sim.outages_s += for_s
        for other in sim.hosts:
            other.connection.lose()
        sim.after(for_s, back)


def wipe(sim, host, for_s):
    """if the job is at rest, the store comes back empty after {for_s} s

    In the middle of a recovery that may end the job.
    """
    plan = sim.store.plan
    if not plan or plan.phase != "running" or plan.request or sim.now <= sim.slow_until + 3:
        return
    all_know = all(other.reaches_store and other.client.plan == plan for other in sim.hosts)
    if all_know and len(sim.judge.worlds[plan.job, plan.generation].machines) == plan.nodes:
        sim.was_wiped = True
        outage(sim, host, for_s)
        sim.store.wipe()


def leases_vanish(sim, host, for_s):
    """all leases vanish"""
    if sim.store.is_up:
        sim.store.drop_leases()


def suspend_job(sim, host, for_s):
    """every node is suspended for {for_s} s"""
    if sim.only_store_faults and any(other.is_frozen for other in sim.hosts):
        return  # two suspensions that overlap would wake some nodes long before others
    for other in sim.hosts:
        other.freeze()
        sim.after(for_s + sim.chance.uniform(0, 1), other.thaw)


def uncertain_writes(sim, host, for_s):
    """for {for_s} s, writes may land late or never"""
    sim.writes_uncertain_until = sim.now + for_s


def slow_watches(sim, host, for_s):
    """for {for_s} s, messages take up to a second"""
    sim.slow_until = sim.now + for_s


def crash(sim, host, for_s):
    """a rank crashes on {node}, if it has one"""
    if host.machine.world:
        sim.script_faults += 1
        host.later(0, host.machine.fail, host.machine.world, False)


def crash_while_saving(sim, host, for_s):
    """a rank crashes on {node} in the middle of a save, if it trains"""
    if (world := host.machine.world) and world.is_training and host.me.stage == "working":
        if not sim.takes_snapshots:
            world.write(world.epoch + 1, whole=False)
        for machine in world.machines.values() if sim.takes_snapshots and world.is_advancing else ():
            if machine is not host.machine:
                machine.take_snapshot(world, world.epoch + 1)
        crash(sim, host, for_s)


def hang(sim, host, for_s):
    """a rank on {node} is stopped for good, if it trains with others"""
    if (world := host.machine.world) and world.is_advancing and world.plan.world_size > 1:
        sim.script_faults += 1
        world.hold_up(host.me.seat.first_rank, None)


def long_evaluation(sim, host, for_s):
    """a healthy rank on {node} keeps the others waiting for a minute and {for_s} s, if it trains"""
    if (world := host.machine.world) and world.is_advancing:
        world.hold_up(host.me.seat.first_rank, 60 + for_s)


def die(sim, host, for_s):
    """{node} dies"""
    host.die()


def freeze(sim, host, for_s):
    """{node} is frozen for {for_s} s"""
    host.freeze()
    sim.after(for_s, host.thaw)


def cut(sim, host, for_s):
    """{node} is cut off from the store for {for_s} s"""

    def heal():
        host.is_cut_off = False
        host.later(sim.chance.uniform(0, 1.5), host.connection.reconnect)

    if not host.is_cut_off:
        host.is_cut_off, sim.cut_at[host.id] = True, sim.now
        host.connection.lose()
        sim.after(for_s, heal)


def cut_world(sim, host, for_s):
    """every node with ranks is cut off from the store for 5 x {for_s} s"""
    for other in sim.hosts:
        if other.machine.world:
            cut(sim, other, 5 * for_s)


def arrive(sim, host, for_s):
    """one more node arrives"""
    sim.add_host()


def terminate(sim, host, for_s):
    """{node} gets SIGTERM"""
    host.later(0, host.report, Leaving("signal", "it got SIGTERM", 143))


def break_gpu(sim, host, for_s):
    """a GPU breaks on {node}"""
    host.machine.has_broken_gpu = True
    crash(sim, host, for_s)


def lagging_mount(sim, host, for_s):
    """{node} sees files {for_s} s late from now on"""
    host.machine.lag_s, sim.mounts_changed_at = for_s, sim.now


def lose_mount(sim, host, for_s):
    """{node} loses its mount"""
    host.machine.is_mounted, sim.mounts_changed_at = False, sim.now


def cut_data_path(sim, host, for_s):
    """the data path of {node} is cut, while its agent still answers"""
    host.machine.has_data_path = False
    if world := host.machine.world:
        sim.script_faults += 1
        host.later(0, host.machine.fail, world, True)


def ftctl_restart(sim, host, for_s):
    """ftctl restart --after-checkpoint, through {node}"""
    _request(sim, host, kind="restart", after_checkpoint=True)


def ftctl_drain(sim, host, for_s):
    """ftctl drain {node}"""
    _request(sim, host, kind="drain", node=host.id)


def ftctl_stop(sim, host, for_s):
    """ftctl stop, through {node}"""
    _request(sim, host, kind="stop")


def _request(sim, host, **fields):
    request = EndRequest(id=str(len(sim.requests)), **fields)
    sim.requests[request.id] = request, sim.disk.saves
    host.later(0, host.agent.submit, request)


OF_THE_STORE = (outage, leases_vanish, suspend_job, uncertain_writes, slow_watches, wipe)
OTHERS = (
    *(crash, crash, crash, crash_while_saving, hang, long_evaluation, die, die, freeze, cut, cut_world),
    *(arrive, terminate, break_gpu, lagging_mount, lose_mount, ftctl_restart, ftctl_drain),
)
BY_NAME = {fault.__name__: fault for fault in (*OF_THE_STORE, *OTHERS, cut_data_path, ftctl_stop)}
