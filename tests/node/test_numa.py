"""--numa-binding, and --virtual-local-rank's need of GPUs."""

import builtins
import inspect
import os
from types import SimpleNamespace

import pytest
from support.slurm import need_namespaces
from support.torch_versions import needs_torch

from ftrun.node.accelerators.numa import CannotBind, cpus_by_gpu

MODES = ("node", "socket", "exclusive", "core-complex")
HOMES = (0, 0, 3, 0, 1)  # each GPU's NUMA node
GPUS = [f"0000:{0x1A + gpu:02x}:00.0" for gpu in range(len(HOMES))]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


@pytest.fixture(scope="module")
def sysfs(tmp_path_factory):
    """2 sockets of 2 NUMA nodes, each of 2 caches of 2 cores. Core n has the CPUs n and n + 16."""
    root = tmp_path_factory.mktemp("sys")

    def cpus_around(core, cores):
        first = core // cores * cores
        return f"{first}-{first + cores - 1},{first + 16}-{first + cores + 15}"

    for address, home in zip(GPUS, HOMES, strict=True):
        write(root / f"bus/pci/devices/{address}/numa_node", home)
    write(root / "devices/system/node/possible", "0-3")
    for cpu in range(32):
        folder, core = root / f"devices/system/cpu/cpu{cpu}", cpu % 16
        write(root / f"devices/system/node/node{core // 4}/cpulist", cpus_around(core, 4))
        write(folder / "topology/physical_package_id", core // 8)
        write(folder / "topology/thread_siblings_list", f"{core},{core + 16}")
        for index, (kind, level, cores) in enumerate([("Data", 1, 1), ("Instruction", 4, 4), ("Unified", 3, 2)]):
            for name, value in {"type": kind, "level": level, "shared_cpu_list": cpus_around(core, cores)}.items():
                write(folder / f"cache/index{index}/{name}", value)
    return root


@pytest.mark.parametrize("allowed", [set(range(32)), set(range(32)) - {0, 16, 17, 13}], ids=["all", "some"])
@pytest.mark.parametrize("mode", MODES)
@needs_torch((2, 9), "an older one has no binding to compare with")
def test_the_cpus_are_those_that_torch_would_choose(sysfs, monkeypatch, mode, allowed):
    from torch.numa import binding

    def inside(call):
        return lambda path: call(path.replace("/sys", str(sysfs), 1))

    def properties(gpu):
        return SimpleNamespace(pci_domain_id=0, pci_bus_id=0x1A + gpu, pci_device_id=0)

    cuda = SimpleNamespace(device_count=lambda: len(GPUS), get_device_properties=properties)
    accelerator = SimpleNamespace(
        **vars(cuda), is_available=lambda: True, current_accelerator=lambda: SimpleNamespace(type="cuda")
    )
    stand_in = SimpleNamespace(cuda=cuda, accelerator=accelerator, get_device_module=lambda _: cuda)
    monkeypatch.setattr(binding, "torch", stand_in)
    monkeypatch.setattr(binding, "open", inside(builtins.open), raising=False)
    system = SimpleNamespace(listdir=inside(os.listdir), path=os.path, sched_getaffinity=lambda _: allowed)
    monkeypatch.setattr(binding, "os", system)
    options = binding.NumaOptions(binding.AffinityMode(mode))
    choose = binding._get_logical_cpus_to_bind_to
    index = next(iter(inspect.signature(choose).parameters))  # renamed in torch 2.14
    torchs = tuple(choose(**{index: gpu}, numa_options=options) for gpu in range(4))
    assert cpus_by_gpu(mode, GPUS, 4, allowed, sysfs) == torchs


@pytest.mark.parametrize(
    ("mode", "gpus", "allowed", "why"),
    [
        ("node", GPUS, {5}, "no CPU of NUMA node 0"),
        ("exclusive", GPUS, {0, 1, 16}, "2 usable core.* for 3 GPUs"),
        ("node", ["unknown"], {0}, "cannot be read"),
    ],
)
def test_it_says_why_it_cannot_bind(sysfs, mode, gpus, allowed, why):
    with pytest.raises(CannotBind, match=why):
        cpus_by_gpu(mode, gpus, 1, allowed, sysfs)


SHOW_CPUS = 'note("cpus", cpus=sorted(os.sched_getaffinity(0)))'


def test_each_rank_runs_near_the_gpu_that_it_sees(job, fake_gpus):
    need_namespaces()
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("this needs two CPUs")
    for gpu in range(2):
        fake_gpus.set(gpu, pci_bus=0x1A + gpu)
        write(job.home / f"pci/{GPUS[gpu]}/numa_node", gpu)
        write(job.home / f"nodes/node{gpu}/cpulist", cpus[gpu])
    mounts = 'mount --bind pci /sys/bus/pci/devices && mount --bind nodes /sys/devices/system/node && exec "$@"'
    job.run(
        *("--nproc-per-node=2", "--numa-binding=node", job.script(SHOW_CPUS)),
        wrapper=("unshare", "--mount", "sh", "-c", mounts, "sh"),
        env={**fake_gpus.env, "CUDA_VISIBLE_DEVICES": "1,0"},
    )
    assert {note["rank"]: note["cpus"] for note in job.notes("cpus")} == {0: [cpus[1]], 1: [cpus[0]]}


def test_without_gpus_the_ranks_run_unbound(job):
    node = job.run("--numa-binding=exclusive", job.script(SHOW_CPUS), env={"CUDA_VISIBLE_DEVICES": ""})
    assert "--numa-binding=exclusive has no effect, and the ranks run unbound: it needs a GPU" in node.output
    assert job.notes("cpus")[0]["cpus"] == sorted(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("visible", "words"), [("0,1", "CUDA_VISIBLE_DEVICES lists 2"), ("", "lists 0"), (None, "this node has 2")]
)
def test_virtual_local_rank_with_too_few_gpus_is_refused(job, fake_gpus, visible, words):
    env = {**fake_gpus.env, "CUDA_VISIBLE_DEVICES": visible}
    node = job.run("--nproc-per-node=3", "--virtual-local-rank", job.script(""), env=env, code=2)
    assert words in node.output
    assert (node.output.count("\n"), job.notes()) == (1, [])
