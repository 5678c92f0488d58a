"""Only the generation that the job has now may write into its folder."""

import asyncio
import signal

from support.jobs import until
from support.plain_scripts import plain, resumed, step_in
from support.relay import Relay

QUICK = "--node-timeout=4", "--rdzv-conf=join_timeout=2", "--checkpoint-dir=out"


def test_a_node_that_wakes_from_a_freeze_does_not_overwrite_later_saves(job, etcd):
    script = plain(
        job,
        """
        save_and_move_on("out/last.pt", resume() + 10)
        note("saved")
        while not (GENERATION == 0 and os.path.exists("woken")):
            time.sleep(0.001)
        write("out/last.pt", 11)
        """,
    )
    old = job.start(*job.on(etcd, 1), *QUICK, script)
    job.until(lambda: job.notes("saved"))
    job.start(*job.on(etcd, 1), *QUICK, script).says("spare:")
    old.signal_all(signal.SIGSTOP)
    job.until(lambda: job.notes("saved", generation=1))
    job.touch("woken")
    rank = job.notes(generation=0)[0]["pid"]
    old.signal_all(signal.SIGCONT)
    until(lambda: rank not in old.processes())
    assert resumed(job) == [0, 10] and step_in(job.home / "out/last.pt") == 20


def test_a_world_that_is_cut_off_saves_on_and_no_spare_starts_beside_it(job, etcd):
    script = plain(
        job,
        """
        save_and_move_on("out/step-1.pt", 1)
        note("saved")
        train_until_told("save again")
        save_and_move_on("out/step-2.pt", 2)
        note("saved again")
        train_until_told("never")
        """,
    )

    async def story():
        async with Relay(etcd.endpoints[0]) as relay:
            job.start(*job.on(etcd, 1), f"--rdzv-endpoint={relay.endpoint}", *QUICK, script)
            await asyncio.to_thread(job.until, lambda: job.notes("saved"))
            spare = job.start(*job.on(etcd, 1), *QUICK, script)
            await asyncio.to_thread(spare.says, "spare:")
            relay.cut()
            await asyncio.to_thread(spare.says, "which is cut off but still uses the checkpoint folder")
            job.touch("save again")
            await asyncio.to_thread(job.until, lambda: job.notes("saved again"))

    asyncio.run(story())
    assert job.generations() == 1 and step_in(job.home / "out/step-2.pt") == 2
