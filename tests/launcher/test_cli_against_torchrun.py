"""The same command lines through torchrun's real parser and through ours."""

import argparse
import os
import shlex

import pytest
from torch.distributed import run as torchrun

from ftrun.errors import UsageError
from ftrun.launcher.options import arguments
from ftrun.launcher.options.cli import parse
from ftrun.launcher.options.table import OPTIONS


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # or torchrun sets it for good
    for name in [name for name in os.environ if name.startswith(("PET_", "FTRUN_"))]:
        monkeypatch.delenv(name)


def their_options():
    return [action for action in torchrun.get_args_parser()._actions if action.option_strings]


def test_we_have_every_option_of_the_installed_torchrun():
    for action in their_options():
        for flag in action.option_strings:
            entries, rest = arguments.split([flag, *([] if action.nargs == 0 else ["value"]), "train.py"])
            assert (list(entries), rest) == ([action.dest.replace("_", "-")], ["train.py"])


def test_we_read_the_same_pet_variables():
    for action in their_options():
        theirs = type(action).__name__ in ("env", "check_env")
        assert (f"PET_{action.dest.upper()}" in OPTIONS[action.dest.replace("_", "-")].variables) == theirs


def test_every_abbreviation_that_torchrun_takes_means_the_same():
    parser, checked = torchrun.get_args_parser(), 0
    flags = {flag for action in their_options() for flag in action.option_strings if flag.startswith("--")}
    for prefix in {flag[:length] for flag in flags for length in range(3, len(flag))} - flags:
        matches = parser._get_option_tuples(prefix)
        if len(matches) == 1:
            assert list(arguments.split([f"{prefix}=1", "train.py"])[0]) == [matches[0][0].dest.replace("_", "-")]
            checked += 1
    assert checked > 200


def bits(streams):
    return {rank: int(value) for rank, value in streams.items()} if isinstance(streams, dict) else int(streams)


@pytest.mark.parametrize(
    ("environ", "line"),
    [
        ({}, "train.py"),
        ({}, "--nnode=1 --nproc_per_node 4 --redirect=3 train.py --nnodes 9 -m -h"),
        ({}, "--nnodes 2:4 --rdzv_backend c10d --rdzv-endpoint=[::1]:400 --rdzv_id 7 --max_restarts=2 train.py"),
        ({}, "--nproc-per-node=cpu --role trainer --local-addr node7 --virtual-local-rank train.py"),
        ({}, "-r3 -t 0:1,1:2 --local_ranks_filter 0,2 --log_dir=logs --logs_specs=default train.py"),
        ({}, "-r=0:3 -mt1 package.module -x"),
        ({}, "--duplicate-stdout-filters a,,b,c --duplicate_stderr_filters=x,,,y train.py"),
        ({}, "--no-python sh -c 'echo ${local_rank} $$'"),
        ({}, "--run-path --no-python train.py a"),
        ({}, "--signals-to-handle=SIGTERM,SIGUSR1 --shutdown-timeout 7 --numa-binding=socket train.py"),
        ({}, "--nproc-per-node=2 --nproc-per-node=3 --rdzv-endpoint= --local-ranks-filter '' train.py ''"),
        ({}, "train.py -- a -- b"),
        ({}, "-- train.py --r --log"),
        ({}, "train.py a -- b"),
        ({"PET_NPROC_PER_NODE": "3", "PET_NNODES": "2", "PET_TEE": "3", "PET_MODULE": "1"}, "train"),
        ({"PET_NPROC_PER_NODE": "3", "PET_MODULE": "0", "PET_NUMA_BINDING": "node"}, "--nproc-per-node=5 train.py"),
        ({"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "9", "PYTHON_EXEC": "/bin/sh"}, "train.py"),
    ],
)
def test_a_command_line_means_the_same(monkeypatch, environ, line):
    if not any("--shutdown-timeout" in action.option_strings for action in their_options()):
        pytest.skip("this torchrun is older than the options that are compared")
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    ours = parse(shlex.split(line), os.environ)
    theirs, program, words = torchrun.config_from_args(torchrun.parse_args(shlex.split(line)))

    command = ours.command
    start = {
        "script": [command.python, "-u"],
        "module": [command.python, "-u", "-m"],
        "run_path": [torchrun.run_script_path],
        "program": [],
    }
    assert [*start[command.kind], command.target, *command.args] == [program, *words]
    assert (ours.rendezvous.min_nodes, ours.rendezvous.max_nodes) == (theirs.min_nodes, theirs.max_nodes)
    assert (ours.nproc, ours.role, ours.max_restarts or 0) == (theirs.nproc_per_node, theirs.role, theirs.max_restarts)
    assert (ours.rendezvous.local_addr, ours.virtual_local_rank) == (theirs.local_addr, theirs.virtual_local_rank)
    assert (",".join(ours.stop_signals), ours.shutdown_timeout_s) == (theirs.signals_to_handle, theirs.shutdown_timeout)
    assert ours.numa_binding == (theirs.numa_options and theirs.numa_options.affinity_mode.value)
    logs, specs = ours.logs, theirs.logs_specs
    assert (logs.redirects, logs.tee) == (bits(specs._redirects), bits(specs._tee))
    assert logs.console_ranks == specs._local_ranks_filter
    assert list(logs.stdout_filters) == theirs.duplicate_stdout_filters
    assert list(logs.stderr_filters) == theirs.duplicate_stderr_filters
    if ours.rendezvous.max_nodes > 1:
        assert ours.rendezvous.job_id == theirs.run_id
    if "--rdzv-endpoint=[" in line:
        assert str(ours.rendezvous.endpoints[0]) == theirs.rdzv_endpoint


@pytest.mark.parametrize(
    "line",
    [
        "",
        "--nnodes=3:2 train.py",
        "--nnodes=0 train.py",
        "--nnodes=1:2:3 train.py",
        "--nproc-per-node=many train.py",
        "--max-restarts=-1 train.py",
        "--max-restarts --standalone train.py",
        "--no-python -m train.py",
        "--start-method=clone train.py",
        "--numa-binding=all train.py",
        "--tee=4 train.py",
        "--local-ranks-filter=a train.py",
        "--logs-specs=absent train.py",
        "--log-dir=train.py train.py",
        "--rdzv=x train.py",
        "--lr=3 train.py",
    ],
)
def test_both_refuse(line):
    refusals = (SystemExit, argparse.ArgumentError, ValueError, RuntimeError, AssertionError, NotADirectoryError)
    with pytest.raises(refusals):
        torchrun.config_from_args(torchrun.parse_args(shlex.split(line)))
    with pytest.raises(UsageError):
        parse(shlex.split(line), {})
