"""ftrun's own options, their sources, the choice of store, and bad input."""

import dataclasses
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ftrun import __version__
from ftrun.errors import UsageError
from ftrun.launcher.options import table
from ftrun.launcher.options.cli import parse
from ftrun.launcher.options.rendezvous import CONF_KEYS
from ftrun.launcher.options.table import OPTIONS
from ftrun.rendezvous.stores.contract import Credentials, Endpoint
from ftrun.settings import Deadlines, Settings

REFERENCE = (Path(__file__).parents[2] / "docs" / "options.md").read_text()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)


def read(options="", **environ):
    return parse([*shlex.split(options), "train.py"], environ)


def test_our_own_options(tmp_path):
    got = read(
        "--checkpoint_dir out --checkpoint-pattern 'w*' --resume-arg --from={} --gpu-release-timeout=2h --no-standby "
        "--node-timeout 1.5m --hang-timeout=auto --health-check 'check -q' --on-event=tell --metrics-addr=[::1]:9100 "
        "--nnodes=2:8 --node-multiple=4"
    )
    assert (got.checkpoint_dir, got.checkpoint_pattern, got.resume_arg) == (tmp_path / "out", "w*", ("--from={}",))
    assert (got.gpu_release_timeout_s, got.rendezvous.node_timeout_s, got.hang_timeout_s) == (7200, 90, "auto")
    assert (got.health_check, got.on_event, got.metrics_addr) == ("check -q", "tell", Endpoint("::1", 9100))
    assert (got.standby, got.rendezvous.node_multiple, got.notices) == (False, 4, ())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "budget"),
    [("", (None, 3)), ("--max-r=0", (0, None)), ("--max-restarts=9 --max-restarts-without-progress=2", (9, 2))],
)
def test_an_explicit_cap_replaces_the_default_budget(options, budget):
    assert (read(options).max_restarts, read(options).max_restarts_without_progress) == budget


def test_the_deadlines_are_the_documented_ones():
    """Other tests shorten them, so nothing else would notice a change."""
    assert read().deadlines == Deadlines(
        suspicious_s=10,  # docs/failures.md
        proof_s=60,
        start_up_s=5 * 60,
        auto_s=60,
        auto_until_first_save_s=10 * 60,
        lagging_mount_s=10,  # docs/checkpoints.md
        stale_mount_s=90,
        kill_s=65,  # docs/restarts.md
    )


def test_a_row_that_names_a_field_has_its_type_and_its_default():
    """mypy checks a row's reader and default against its annotation, but cannot follow the field's name."""
    fields = {field.name: field for field in dataclasses.fields(Settings)}
    for name, annotation in table.__annotations__.items():
        option = getattr(table, name)
        if option.field:
            field = fields[option.field]
            assert (annotation, option.default) == (f"Option[{field.type}]", field.default), name


def test_each_source_outranks_the_next():
    assert read().role == "default"
    Path("pyproject.toml").write_text('[tool.ftrun]\nrole = "pyproject"\nno_standby = true')
    Path("job.toml").write_text('role = "config"')
    assert read().role == "pyproject"
    assert read("--config job.toml", PET_ROLE="").role == "config"
    assert read(FTRUN_CONFIG="job.toml", PET_ROLE="pet").role == "pet"
    assert read(PET_ROLE="pet", FTRUN_ROLE="ftrun").role == "ftrun"
    assert read("--role=flag", FTRUN_ROLE="ftrun").role == "flag"
    assert (read("--config job.toml").standby, read("--no-standby=0").standby) == (False, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_toml_of_the_reference(encoding):
    Path("job.toml").write_text(re.search(r"```toml\n(.*?)```", REFERENCE, re.S)[1], encoding, newline="\r\n")
    got = read("--config=job.toml")
    assert (got.nproc, got.resume_arg, got.hang_timeout_s) == (2, ("--resume", "{}"), 600)
    assert got.rendezvous.join_timeout_s == 1200


@pytest.mark.parametrize(
    ("toml", "complaint"),
    [
        ("chekpoint_dir = 'x'", "unknown key 'chekpoint_dir' in job.toml; the nearest is checkpoint-dir"),
        ("nnodes = 2:4", "job.toml is not valid TOML.*line 1"),
        ("nnodes = 0", "nnodes in job.toml is '0'; expected N or MIN:MAX"),
        ("log-dir = true", "log-dir in job.toml is not a switch"),
        ("role = [1]", "role in job.toml must be a string or a number"),
        ("log-dir = 'a'\nlog_dir = 'b'", "set twice"),
        ("nnodes = 2\n[tool.ftrun]\ntee = 3", "nnodes in job.toml stands above"),
    ],
)
def test_a_bad_file_is_named(toml, complaint):
    Path("job.toml").write_text(toml)
    with pytest.raises(UsageError, match=complaint):
        read("--config=job.toml")


def test_a_broken_pyproject_that_does_not_mention_us_is_ignored():
    Path("pyproject.toml").write_bytes(b"[project\xff")
    assert read().nproc == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", {"store": "memory", "master_port": None}),
        ("--rdzv-id=kept --master-port=1234", {"store": "memory", "job_id": "kept", "master_port": 1234}),
        ("--rdzv-endpoint=localhost:1234", {"master_port": 1234, "endpoint_option": "--rdzv-endpoint"}),
        ("--rdzv-backend=c10d --rdzv-endpoint=localhost:1234", {"store": "memory", "master_port": None}),
        ("--standalone --nnodes=1:4 --rdzv-backend=etcd", {"store": "memory", "max_nodes": 1}),
        ("--nnodes=1:4 --rdzv-backend=c10d --rdzv-endpoint=localhost:0", {"store": "memory", "max_nodes": 1}),
        (
            "--nnodes=2 --master-addr=n0 --rdzv-conf=timeout=77",
            {"endpoints": (Endpoint("n0", 29500),), "is_host": True, "node_rank": 0, "connect_timeout_s": 77},
        ),
        (
            "--nnodes=2 --node-rank=1 --master-addr=::1 --master-port=9",
            {"store": "tcp", "endpoints": (Endpoint("::1", 9),), "is_host": False, "endpoint_option": "--master-port"},
        ),
        (
            "--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=n0 --node-rank=1 --master-port=9",
            {"endpoints": (Endpoint("n0", 29400),), "is_host": None, "node_rank": 1, "master_port": None},
        ),
        (
            "--nnodes=2 --rdzv-backend=c10d --rdzv-conf=is_host=no,keep_alive_interval=2,last_call_timeout=0",
            {"is_host": False, "node_timeout_s": 6, "last_call_s": 0},
        ),
        (
            "--rdzv-backend=etcd-v2 --rdzv-endpoint='https://a, [::1]:9' --rdzv-conf=etcd_prefix=/x",
            {"store": "etcd", "endpoints": (Endpoint("a", 2379), Endpoint("::1", 9)), "etcd_prefix": "/x"},
        ),
    ],
)
def test_the_choice_of_store(options, expected):
    rendezvous = read(options).rendezvous
    assert {name: getattr(rendezvous, name) for name in expected} == expected


def test_one_node_jobs_get_ids_of_their_own():
    assert read().rendezvous.job_id != read().rendezvous.job_id


def test_the_etcd_login_comes_from_the_environment_and_is_never_shown(tmp_path):
    got = read(
        "--rdzv-backend=etcd --rdzv-id=j --rdzv-conf=cacert=train.py,password=secret1",
        FTRUN_ETCD_USER="me",
        FTRUN_ETCD_PASSWORD="secret2",
    )
    assert got.rendezvous.credentials == Credentials(True, str(tmp_path / "train.py"), None, None, "me", "secret2")
    assert "FTRUN_ETCD_PASSWORD" in got.notices[0]
    assert "secret" not in repr(got)
    for backend in ("etcd", "c10d", "static"):
        with pytest.raises(UsageError, match="FTRUN_ETCD_PASSWORD") as caught:
            read(f"--rdzv-backend={backend} --rdzv-endpoint=https://me:secret@a")
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize("conf", ["password:secret", "timeout=5;password=secret", "timeout=5, Password secret"])
def test_a_mistyped_password_is_not_repeated(conf):
    (notice,) = read(f"--rdzv-conf='{conf}'").notices
    assert "FTRUN_ETCD_PASSWORD" in notice and "secret" not in notice


@pytest.mark.parametrize(("endpoint", "told"), [("a", True), ("https://a", False), ("127.0.0.1", False)])
def test_a_password_in_the_clear_is_pointed_out(endpoint, told):
    options = f"--rdzv-backend=etcd --rdzv-id=j --rdzv-endpoint={endpoint}"
    notices = read(options, FTRUN_ETCD_USER="me", FTRUN_ETCD_PASSWORD="secret").notices
    assert any("in the clear" in notice for notice in notices) == told


def test_notices():
    got = read(
        "--monitor-interval=5 --signals-to-handle=SIGTERM,SIGKILL "
        "--rdzv-conf=\"'join_timeout=5,jion_timeout=1,is_host=1,bare,read_timeout=soon,timeout=5'\"",
        VIRTUAL_ENV="/envs/other",
    )
    assert (got.rendezvous.join_timeout_s, got.stop_signals) == (5, ("SIGTERM",))
    expected = ["--monitor-interval", "is join_timeout", "'is_host'", "'bare'", "'read_timeout'", "SIGKILL", "/other"]
    assert all(part in notice for part, notice in zip(expected, got.notices, strict=True))
    assert sys.executable in got.notices[-1]
    assert read(VIRTUAL_ENV=sys.prefix, CONDA_PREFIX="/envs/base").notices == ()


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--standalone", "no script was given"),
        pytest.param(f"--role={'r' * 300} train.py", "--role is .*at most 200 printable characters", id="long role"),
        pytest.param("--role=\udcff train.py", "--role is .*printable characters", id="undecodable role"),
        pytest.param(f"--local-addr={'a.' * 200}a train.py", "--local-addr is .*a host name", id="long host name"),
        ("--node-rank=99999999999 train.py", "--node-rank is .*from 0 to 2147483647"),
        ("absent.py", "the script 'absent.py' does not exist"),
        (".", "a folder without __main__.py"),
        ("sh train.py", "'sh' is a program.*--no-python"),
        ("--no-python absent", "the program 'absent' was not found"),
        ("--no-python ./train.py", "chmod"),
        ("--chekpoint-dir=x train.py", "the nearest is --checkpoint-dir"),
        ("--resume=x train.py", "ambiguous; write one of --resume-arg, --resume-from"),
        ("--check=x train.py", "ambiguous; write one of --checkpoint-dir, --checkpoint-pattern"),
        ("--nproc-per-node train.py", "--nproc-per-node is 'train.py'"),
        ("--nproc-per-node=gpu train.py", "no GPU is visible"),
        ("--log-dir=train.py/logs train.py", "train.py' is a file"),
        ("--checkpoint-dir=train.py train.py", "is a file"),
        ("--checkpoint-dir=s3://bucket/run train.py", "object store"),
        ("--resume-from=none train.py", "needs --checkpoint-dir"),
        ("--node-timeout=soon train.py", "a duration such as"),
        ("--node-timeout=0 train.py", "above zero"),
        ("--nnodes=2 --node-rank=2 train.py", "count from 0 to 1"),
        ("--nnodes=2 --standalone train.py", "--standalone means one node"),
        ("--nnodes=5:7 --node-multiple=4 train.py", "none of these is a multiple of 4"),
        ("--nnodes=2 --rdzv-endpoint=a:1,b:1 train.py", "only --rdzv-backend=etcd takes several"),
        ("--master-port=70000 train.py", "a port from 0 to 65535"),
        ("--rdzv-backend=zookeeper train.py", "one of static, c10d, etcd"),
        ("--rdzv-backend=etcd --rdzv-conf=ca_cert=absent train.py", "ca_cert in --rdzv-conf is 'absent'"),
        ("--config=absent.toml train.py", "cannot read the --config file"),
    ],
)
def test_bad_input_gets_one_line(line, complaint):
    with pytest.raises(UsageError, match=complaint) as caught:
        parse(shlex.split(line), {"PATH": os.defpath, "CUDA_VISIBLE_DEVICES": ""})
    assert "\n" not in str(caught.value)


def test_a_bad_variable_is_named():
    with pytest.raises(UsageError, match="PET_NNODES is 'two'"):
        read(PET_NNODES="two")


@pytest.mark.slow
def test_auto_counts_gpus_or_else_cores(monkeypatch):
    assert read("--nproc-per-node=auto", CUDA_VISIBLE_DEVICES="").nproc == len(os.sched_getaffinity(0))
    monkeypatch.setattr(
        "ftrun.launcher.options.devices.detect_accelerators",
        lambda environ: Mock(count=lambda: 77, may_be_for_graphics=False),
    )
    assert (read("--nproc-per-node=auto").nproc, read("--nproc-per-node=gpu").nproc) == (77, 77)


def test_a_logs_specs_plugin_chooses_the_folder(tmp_path, monkeypatch):
    (tmp_path / "site_logs.py").write_text(
        "class Specs:\n"
        "    def __init__(self, log_dir, redirects, tee, local_ranks_filter):\n"
        "        self.root_log_dir = f'{log_dir}/{tee.name}'\n"
    )
    (info := tmp_path / "site_logs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: site_logs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torchrun.logs_specs]\nsite = site_logs:Specs\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert read("--logs-specs=site --log-dir=logs -t3").logs.directory == tmp_path / "logs" / "ALL"


_names = st.sampled_from(sorted(set(OPTIONS) - {"help", "version", "config"}))
_values = st.text(max_size=12) | st.text("0123456789:,=.[]-e/ ", max_size=9) | st.sampled_from(["etcd", "c10d", "2"])


@settings(max_examples=400, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(_names, _values, max_size=3))
def test_any_values_give_settings_or_one_line(options):
    try:
        lines = parse([*(f"--{name}={value}" for name, value in options.items()), "train.py"], {}).notices
    except UsageError as error:
        lines = [str(error)]
    assert all(line.isprintable() for line in lines)


def test_help_and_version(capsys):
    for flag in ("-h", "--version"):
        with pytest.raises(SystemExit, match="0"):
            parse([flag], {"PET_NNODES": "broken"})
    text = capsys.readouterr().out
    assert all(f"--{name} " in text for name in OPTIONS)
    assert text.endswith(f"ftrun {__version__}\n")


def test_the_examples_in_the_help_parse(capsys):
    with pytest.raises(SystemExit):
        parse(["--help"], {})
    examples = capsys.readouterr().out.partition("Examples:")[2].replace("\\\n", "").replace("=gpu", "=1").split("\n")
    jobs = [shlex.split(line)[1:] for line in examples if line and "--wrap" not in line]
    assert [parse(words, {"OMP_NUM_THREADS": "1"}).notices for words in jobs] == [(), (), ()]


def test_the_reference_has_a_row_for_every_option_and_no_other():
    first_cells = " ".join(re.findall(r"^\| (`[^|]*) \|", REFERENCE, re.M))
    assert set(re.findall(r"`--([a-z-]+)", first_cells)) == set(OPTIONS)
    assert all(f"`{key}`" in first_cells for keys in CONF_KEYS.values() for key in keys)


@pytest.mark.slow
def test_the_ordinary_path_imports_nothing_heavy():
    code = (
        "import sys; from ftrun.launcher.options.cli import parse;"
        "parse(['--nproc-per-node=auto', '--logs-specs=default', '--nnodes=2', 'train.py'], {});"
        "print({'torch', 'aiohttp', 'tomllib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_bash_takes_the_completion_script(capsys):
    with pytest.raises(SystemExit):
        parse(["--print-completion=bash"], {})
    shown = subprocess.check_output(["bash", "-c", f"{capsys.readouterr().out}complete -p ftrun"], text=True)
    assert "--checkpoint-dir" in shown


def test_the_prefix_of_teed_lines_can_name_the_host(job):
    node = job.run("--tee=1", "--log-line-prefix-template=${hostname}:${rank}: ", job.script("print('hello')"))
    assert f"{os.uname().nodename}:0: hello" in node.output
