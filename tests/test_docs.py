"""The commands that the manual shows are run as they stand, and what it names exists.

`srun` is left to tests/slurm, which runs the batch files in examples/.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.ftctl import status
from support.jobs import PATIENCE_S, REPO, STEADY

from ftrun.agent.reporting.metrics import Metrics

PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/*.md"))]
TUTORIAL = REPO / "docs/tutorial.md"
# Where ftrun puts a message together: at a number with its noun, a name from the sample run, or between two clauses.
FILLED_IN = (
    r"(?:rank |step )?\S*\d\S*(?: (?:other )?ranks?| nodes?| steps)?"
    r"|\(vm\)|SIGKILL|all_reduce|OSError: .*"
    r"|[,;:()]| and |(?= are )"
)


def commands(page, program):
    """From code blocks, and from table cells that hold nothing else."""
    text = (REPO / page).read_text().replace("\\\n", "")
    blocks = "\n".join(re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S) + re.findall(r"\n\n    (.*)\n\n", text))
    rows = blocks.splitlines() + re.findall(r"\| `([^`]*)` \|$", text, re.M)
    return [row for row in rows if row.startswith(f"{program} ") and "[options]" not in row]


def localised(command, job, etcd):
    return re.sub(r"etcd\d:2379", etcd.address, command).replace("/shared", str(job.home)).replace("=gpu", "=1")


def start(job, command):
    """The shell reads the words, and the command that is installed gets them."""
    return job.start(wrapper=("sh", "-c", f"exec {Path(sys.executable).parent}/{command}"))


def shell(job, command):
    env = {**job.env, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        command, shell=True, cwd=job.home, env=env, capture_output=True, text=True, timeout=PATIENCE_S
    )
    assert done.returncode == 0, command + done.stdout + done.stderr
    return done.stdout


def test_the_readmes_first_screen(job):
    (job.home / "examples").symlink_to(REPO / "examples")
    (train, *_), (look,) = commands("README.md", "ftrun"), commands("README.md", "ftctl")
    assert float(re.search(r"epoch 10: accuracy ([\d.]+)%", shell(job, train))[1]) > 90
    shown = shell(job, look)
    assert "succeeded" in shown and "epoch-10.pt" in shown


@pytest.mark.parametrize("command", [it for page in PAGES for it in commands(page, "ftrun") if "examples/" not in it])
def test_a_launch_from_the_manual(job, etcd, command):
    job.script("", name="train.py")
    count = int(re.search(r"--nnodes=(?:\d:)?(\d)|$", command)[1] or 1)
    nodes = [start(job, localised(command, job, etcd)) for _ in range(count)]
    assert [node.exit_code() for node in nodes] == [0] * count
    assert len(job.notes()) == job.notes()[0]["size"]


def test_the_ftctl_commands_of_the_manual(job, etcd):
    script = job.script(f"""
    for step in range(1000 * (GENERATION == RANK == 0)):
        wait_for("save"); save(f"checkpoints/step-{{step}}.pt"); time.sleep(0.5)
    {STEADY}""")
    options = *job.on(etcd, "1:2", "run1"), "--log-dir=logs", "--checkpoint-dir=checkpoints", script
    nodes = [job.start("--rdzv-conf=last_call_timeout=100", *options) for _ in range(2)]
    job.started(0, size=2)
    watch, *others = commands("docs/operating.md", "ftctl")
    watcher = start(job, watch)
    for command in others:
        victim = status(job)["nodes"][-1]["member"]
        shell(job, localised(command, job, etcd).replace("node07", victim))
        if "restart" in command:
            job.until(lambda: status(job)["pending_request"])
            job.touch("save")
            job.until(lambda: len(job.journal("launched", generation=1)) == 2)
        if "drain" in command:
            job.started(2, size=1)
        if "stop" in command:
            assert 143 in [node.exit_code() for node in nodes]
    assert watcher.exit_code() == 0 and "stopped" in watcher.output


def test_the_tutorial(job):
    (job.home / "examples").symlink_to(REPO / "examples")
    steps = "".join(re.findall(r"^```sh\n(.*?)^```", TUTORIAL.read_text(), re.M | re.S)).splitlines()
    said = [shell(job, f"{command} 2>&1") for command in steps]
    assert "rehearsal passed: the script came back at epoch-4.pt, and went on to epoch-5.pt" in said[1]
    assert "resuming from epoch-2.pt" in said[4] and "epoch-6.pt  in " in said[5]
    shell(job, "ftctl checkpoints checkpoints --restore")
    assert len(list(job.home.glob("checkpoints/epoch-*.pt"))) == 6


def test_every_message_in_the_manual_is_one_that_ftrun_prints():
    source = "".join(path.read_text() for path in REPO.glob("ftrun/**/*.py"))
    cells = re.findall(r"^\| (`.*?`) \|", (REPO / "docs/messages.md").read_text(), re.M)
    parts = [part for cell in cells for text in re.findall("`(.*?)`", cell) for part in text.split("...")]
    samples = [line for page in PAGES for line in re.findall(r"^ftrun: (.*)", page.read_text(), re.M)]
    parts += [part for line in samples for part in re.split(FILLED_IN, line)]
    parts = [part.strip() for part in parts if part.strip()]
    assert len(parts) > 80 and [part for part in parts if part not in source] == []


def test_the_metrics_in_the_manual_are_the_ones_that_are_served(job):
    families = Metrics("run", "node", lambda: (None, None), lambda: None).registry.collect()
    served = {each.name + "_total" * (each.type == "counter") for each in families}
    assert set(re.findall(r"`(ftrun_\w+)`", (REPO / "docs/operating.md").read_text())) == served


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    paths = [page.parent / each for each in re.findall(r"\]\(([^)#:]+)[^):]*\)", text)]
    paths += [REPO / each for each in re.findall(r"`((?:scripts|examples|tests|ftrun)/[\w./-]*)", text)]
    assert [path for path in paths if not path.exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, REPO / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_to_sections_lead_to_a_heading(page):
    links = re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text())
    assert [(name, anchor) for name, anchor in links if anchor not in anchors(page.parent / (name or page.name))] == []
