"""A restart runs the same experiment, whatever the user has edited meanwhile."""

import sys

import pytest
from support.ftctl import ftctl

SCRIPT = """
    import inspect, importlib.util, model
    from ftrun.worker import heartbeat
    spec = importlib.util.spec_from_file_location("plugin", "plugin.py")
    spec.loader.exec_module(plugin := importlib.util.module_from_spec(spec))
    {before}
    heartbeat(1)
    view = [__file__, __name__, __spec__ and __spec__.name, sys.argv, sys.path, inspect.getsource(model)]
    note("ran", versions=["first", model.VERSION, plugin.VERSION], view=view)
    while not os.path.exists("finish"):
        os._exit(1) if RANK == 0 and os.path.exists(f"crash-{{GENERATION}}") else time.sleep(0.02)
"""


@pytest.fixture
def project(job):
    for name in ("model.py", "plugin.py"):
        (job.home / name).write_text("VERSION = 'first'\n")
    (job.home / "config.yaml").write_text("rate: first")
    return lambda before="pass": job.script(SCRIPT.format(before=before))


def edit(job, *names):
    for name in names:
        (job.home / name).write_text((job.home / name).read_text().replace("first", "second"))


def ran(job, generation, count=1, is_heard=True):
    job.until(lambda: len(job.notes("ran", generation=generation)) == count)
    if is_heard:
        job.until(lambda: job.journal("first_step", generation=generation), "the agent to have heard what was loaded")
    return job.notes("ran", generation=generation)[-1]


@pytest.mark.parametrize("how", [("job.py",), ("-m", "job"), ("--no-python", "sh", "-c", f"{sys.executable} job.py")])
def test_a_restart_runs_the_code_that_the_job_began_with(job, project, how):
    project()
    node = job.start(*how)
    first = ran(job, 0)
    edit(job, "job.py", "model.py", "plugin.py")
    job.touch("crash-0")
    assert (ran(job, 1)["versions"], ran(job, 1)["view"]) == (["first"] * 3, first["view"])
    node.says("the job goes on with the code that it began with")


def test_ftctl_restart_takes_up_edits_which_then_count_as_the_first(job, project):
    node = job.start(project("open('config.yaml').read()"))
    ran(job, 0)
    edit(job, "job.py", "model.py", "config.yaml")
    ftctl(job, "restart")
    assert ran(job, 1)["versions"] == ["second", "second", "first"]
    node.says("taking up the changes to")
    edit(job, "plugin.py")
    job.touch("crash-1")
    assert ran(job, 2)["versions"] == ["second", "second", "first"]


SPAWN = "import multiprocessing.popen_spawn_posix"
CANNOT = {  # what the script does first, ftrun's options, and the file that is edited
    "settings": ("open('config.yaml').read()", (), "config.yaml"),
    "settings after a pause": ("heartbeat(quiet_s=60); open('config.yaml').read()", (), "config.yaml"),
    "settings as Python": ("exec(open('other.py').read())", (), "other.py"),
    "settings that are run": ("import runpy; runpy.run_path('other.py')", (), "other.py"),
    "settings that are copied": ("import shutil; shutil.copy('config.yaml', 'copy.yaml')", (), "config.yaml"),
    "settings beside a temporary file": (
        "import tempfile; tempfile.NamedTemporaryFile(dir='.'); open('config.yaml').read()",
        (),
        "config.yaml",
    ),
    "settings with a namesake in a removed folder": (
        "import shutil; open('config.yaml').read(); os.mkdir('old'); touch('old/config.yaml'); shutil.rmtree('old')",
        (),
        "config.yaml",
    ),
    "a script that it starts": ("subprocess.run([sys.executable, 'other.py'])", (), "other.py"),
    "spawned workers": (SPAWN, (), "model.py"),
    "an installed library": (
        "sys.path.append('site-packages'); import lib; await_pulses()",
        (),
        "site-packages/lib.py",
    ),
    "no hook": ("pass", ("--no-hook",), "job.py"),
    "no log folder": ("pass", ("--log-dir=/dev/null",), "model.py"),
}


@pytest.mark.parametrize("case", CANNOT)
def test_where_the_first_version_cannot_be_run_the_job_stops_and_names_the_file(job, project, case):
    before, options, name = CANNOT[case]
    (job.home / "site-packages").mkdir()
    for other in ("other.py", "site-packages/lib.py"):
        (job.home / other).write_text("VERSION = 'first'\n")
    node = job.start("--max-restarts=3", *options, project(before))
    ran(job, 0, is_heard=False)
    edit(job, name)
    job.touch("crash-0")
    assert node.exit_code() == 1 and f"{name} has changed since the job began" in node.output
    assert job.generations() == 1


def test_an_edit_just_after_the_launch_is_not_run_either(job, project):
    script = project()
    path = job.home / script
    path.write_text(path.read_text().replace("import inspect", "GENERATION and wait_for('edited'); import inspect"))
    job.start(script)
    ran(job, 0)
    job.touch("crash-0")
    job.started(1, 1)
    edit(job, "model.py")
    job.touch("edited")
    assert ran(job, 2)["versions"] == ["first"] * 3


def test_a_file_that_is_saved_unchanged_or_that_a_peer_keeps_its_place_in_is_no_edit(job, project, etcd):
    (job.home / "state.json").write_text("0")
    script = project("open('config.yaml'), open('state.json'), meet(), RANK or open('state.json', 'w').write(NODE)")
    for _ in range(2):
        job.start(*job.on(etcd, 2), script)
    ran(job, 0, count=2)
    (job.home / "config.yaml").write_text("rate: first")
    job.touch("crash-0")
    ran(job, 1, count=2)


@pytest.mark.parametrize("name", ["job.py", "model.py"])
def test_a_spare_has_the_first_script_but_not_the_first_modules(job, project, etcd, name):
    words = *job.on(etcd, 1), project()
    first = job.start(*words)
    ran(job, 0)
    spare = job.start(*words)
    spare.says("this node is a spare")
    edit(job, name)
    first.process.terminate()
    if name == "job.py":
        assert ran(job, 1)["versions"] == ["first"] * 3
    else:
        assert spare.exit_code() == 1 and "model.py has changed since the job began" in spare.output


def test_a_library_that_is_installed_again_unchanged_is_no_edit(job, project):
    library = job.home / "site-packages/lib.py"
    library.parent.mkdir()
    library.write_text("VERSION = 'first'")
    job.start(project(CANNOT["an installed library"][0]))
    ran(job, 0)
    library.unlink()
    library.write_text("VERSION = 'first'")
    job.touch("crash-0")
    assert ran(job, 1)["versions"] == ["first"] * 3
