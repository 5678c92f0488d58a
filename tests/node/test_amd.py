"""AMD GPUs, on a folder that is laid out as ROCm's kernel driver lays out /sys."""

import os
import shutil

import pytest

from ftrun.node.accelerators.detect import detect_accelerators

ELSEWHERE = 5_000_000  # above any pid_max


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def use(root, gpu, used_mib, mib_by_pid):
    put(root / f"sys/class/drm/renderD{128 + gpu}/device/mem_info_vram_used", used_mib << 20)
    shutil.rmtree(root / "sys/class/kfd/kfd/proc", ignore_errors=True)
    for pid, mib in mib_by_pid.items():
        for other in range(4):
            put(root / f"sys/class/kfd/kfd/proc/{pid}/vram_{700 + other}", (mib << 20) * (other == gpu))


@pytest.fixture
def root(tmp_path):
    """Nine CPUs, and four GPUs, of which a container has been given all but the third."""
    nodes = tmp_path / "sys/class/kfd/kfd/topology/nodes"
    for node in range(9):
        put(nodes / f"{node}/properties", "simd_count 0\nlocation_id 0\ndrm_render_minor 0")
    for gpu in range(4):
        facts = f"simd_count 1216\nlocation_id {(gpu + 5) << 8}\ndomain 0\nunique_id {0xA0 + gpu}"
        put(nodes / f"{9 + gpu}/properties", f"{facts}\ndrm_render_minor {128 + gpu}")
        put(nodes / f"{9 + gpu}/gpu_id", 700 + gpu)
        use(tmp_path, gpu, 300, {})
        if gpu != 2:
            put(tmp_path / f"dev/dri/renderD{128 + gpu}", "")
    return tmp_path


@pytest.mark.parametrize(
    ("variables", "buses"),
    [
        ({}, [5, 6, 8]),
        ({"HIP": "2,0"}, [8, 5]),
        ({"CUDA": "1"}, [6]),
        ({"HIP": "0", "CUDA": "1"}, [5]),
        ({"ROCR": "2,1", "HIP": "1"}, [6]),
        ({"ROCR": "GPU-00000000000000a3"}, [8]),
        ({"HIP": "1,7,0"}, [6]),
        ({"HIP": ""}, []),
    ],
)
def test_the_visible_gpus(root, variables, buses):
    gpus = detect_accelerators({f"{name}_VISIBLE_DEVICES": value for name, value in variables.items()}, root)
    assert (gpus.count(), gpus.pci_addresses()) == (len(buses), [f"0000:{bus:02x}:00.0" for bus in buses])


def test_a_dead_ranks_memory_is_held_until_it_is_back(root):
    watch = detect_accelerators({}, root).watch(3)
    use(root, 1, 4396, {ELSEWHERE: 4096})
    watch.note_users([ELSEWHERE])
    assert [str(held) for held in watch.held()] == [f"GPU 1: 4.0 GiB still held by pid {ELSEWHERE} (exited)"]
    use(root, 1, 300, {})
    assert watch.held() == []


def test_another_tenant_on_a_gpu_that_no_rank_has_is_not_waited_for(root):
    watch = detect_accelerators({}, root).watch(1)
    use(root, 1, 4396, {ELSEWHERE: 4096})
    watch.note_users([os.getpid()])
    assert watch.held() == []


def test_a_gpu_that_only_draws_the_screen_is_not_waited_for(root):
    watch = detect_accelerators({}, root).watch(3)
    use(root, 0, 2000, {})
    watch.note_users([os.getpid()])
    assert (watch.held(), watch.label(0)) == ([], None)


def test_auto_starts_a_rank_for_each_accelerator_that_torch_counts_and_unwatched_gpus_are_said_once(job):
    torch = """
        import sys, types
        cuda = accelerator = sys.modules["torch.cuda"] = types.ModuleType("torch.cuda")
        cuda._initialized, cuda.is_available, cuda.device_count = True, lambda: True, lambda: 5
    """
    job.script(torch, "torch.py", prelude="")
    node = job.run("--nproc-per-node=auto", job.script("import torch"))
    assert len(job.notes()) == 5 and node.output.count("cannot watch this node's GPUs") == 1
