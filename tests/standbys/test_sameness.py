"""A warm rank is the same as a cold one. Where it could not be, the rank starts cold and ftrun says why."""

import os
import subprocess

import pytest
from support.ftctl import ftctl, status

PART = """
WHICH, TABLE, calls = "usual", {"relu": abs}, 0
class Layer:
    def forward(self): return "usual"
def count():
    global calls
    calls += 1
"""
# The library, the script, and what it leaves in `seen`. Generation 0 is cold, and must see and print the same.
ALIKE = {
    "variables": (
        "MODE = os.environ.get('MODE'); os.environ['LIB_SET'] = 'yes'",
        """
        before = os.environ.get("MODE"), os.environ.get("LIB_SET")
        os.environ["MODE"] = "fast"
        import lib
        seen = [*before, lib.MODE, os.environ["LIB_SET"]]
        """,
        [None, None, "fast", "yes"],
    ),
    "sys.path": (
        "sys.path.append('added')",
        "before = 'added' in sys.path\nimport lib\nseen = [before, sys.path[-1]]",
        [False, "added"],
    ),
    "a package that it needs, imported before a variable is set": (
        "import part; MODE = os.getenv('MODE')",
        "import part\nhidden = 'lib' not in sys.modules\nos.environ['MODE'] = 'fast'\nimport lib\n"
        "seen = [hidden, lib.part is part, lib.MODE]",
        [True, True, "fast"],
    ),
    "pinning": (
        "CPUS = len(os.sched_getaffinity(0))",
        "os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])\nimport lib\nseen = lib.CPUS",
        1,
    ),
    "sys.modules": (
        "",
        """
        import importlib.util
        seen = [importlib.util.find_spec("lib").origin.endswith("lib.py"), "lib" in sys.modules]
        import lib
        seen += [sys.modules["lib"] is lib, type(lib.__spec__.loader).__name__]
        """,
        [True, False, True, "SourceFileLoader"],
    ),
    "a pass over all variables": (
        "MINE = {name: value for name, value in os.environ.items() if name.startswith('TEST_N')}; dict(os.environ)",
        "import lib\nseen = lib.MINE",
        {"TEST_NODE": "n0"},
    ),
    "output": ("print('| hello'); print('| there', file=sys.stderr)", "print('| first')\nimport lib", None),
    "logging": (
        "import logging; log = logging.getLogger('lib'); log.setLevel(logging.WARNING)",
        """
        import logging.config
        logging.config.dictConfig({"version": 1})
        logging.basicConfig(level=logging.INFO, format="| %(name)s %(message)s")
        import lib
        lib.log.warning("in use")
        seen = [lib.log.disabled, lib.log.level, logging.root.level]
        """,
        [False, 30, 20],
    ),
    "warnings": (
        """
        import warnings
        warnings.warn("hidden")
        warnings.filterwarnings("ignore", "the library's")
        """,
        """
        import warnings
        warnings.filterwarnings("ignore", "hidden", module="lib")
        import lib
        seen = warnings.filters[0][1].pattern
        """,
        "the library's",
    ),
    "a library that keeps state, and a new attribute that no import asks for": (
        "import part; WHICH = part.WHICH",
        "import part\npart.count(), setattr(part, 'extra', 1)\nimport lib\nseen = [part.calls, lib.WHICH]",
        [1, "usual"],
    ),
    "a draw before the script has a seed": ("import random; random.random()", "import lib", None),
    "a patch after the import": ("VALUE = 1", "import lib\nlib.VALUE = os.ctermid = lambda: 2\nseen = lib.VALUE()", 2),
}


@pytest.mark.parametrize("case", ALIKE)
def test_what_the_script_does_before_an_import_takes_effect(job, parking, case):
    library, script, expected = ALIKE[case]
    parking.install("lib", library)
    (parking.site / "part.py").write_text(PART)
    node = parking.start(script)
    parking.parked()
    rank = parking.restart()
    assert (rank["warm"], rank["seen"], parking.ready(0)["seen"]) == (["lib"], expected, expected)
    job.touch("finish")
    assert node.exit_code() == 0
    printed = [row for row in node.output.splitlines() if not row.startswith("ftrun:")]
    assert printed[: len(printed) // 2] == printed[len(printed) // 2 :]
    assert bool(printed) == ("| " in library + script)


# What `lib` takes from its surroundings as TAKEN, what the script has done to them, and the name of that.
CHANGED = {
    "a value": ("part.WHICH", "part.WHICH = 'mine'", "part.WHICH"),
    "a class": ("part.Layer.__name__", "part.Layer = type('mine', (), {})", "part.Layer"),
    "a method": ("part.Layer().forward()", "part.Layer.forward = lambda _: 'mine'", "part.Layer.forward"),
    "a table": ("part.TABLE['relu'](1)", "part.TABLE['relu'] = lambda _: 'mine'", "part.TABLE.relu"),
    "a shim": ("getattr(part, 'shim', None)", "part.shim = 'mine'", "part.shim"),
    "by a library that is not listed": ("part.WHICH", "import kernels", "part.WHICH"),
    "the standard library": ("os.ctermid()", "os.ctermid = lambda: 'mine'", "os.ctermid"),
    "stdout": ("type(sys.stdout).__name__", "sys.stdout = type('mine', (), {'flush': int})()", "sys.stdout"),
    "a seed": ("random.random() == random.Random(1).random() and 'mine'", "random.seed(1)", "random"),
}


@pytest.mark.parametrize("case", CHANGED)
def test_an_import_that_follows_a_patch_is_left_to_the_rank(job, parking, case):
    taken, change, name = CHANGED[case]
    (parking.site / "part.py").write_text(PART)
    (parking.site / "kernels.py").write_text("import part; part.WHICH = 'mine'")
    parking.install("lib", "import part")
    parking.install("later", f"import part, random; TAKEN = {taken}")
    node = parking.start(f"import lib, part, random\n{change}\nimport later\nseen = later.TAKEN")
    parking.parked()
    first = parking.restart()
    node.says(f"{name} had been changed by the time that later was imported")
    parking.parked(generation=first["generation"])
    second = parking.restart(first["generation"])
    assert (first["seen"], second["seen"], second["warm"]) == ("mine", "mine", ["lib"])


def test_a_file_that_an_import_read_is_read_again_once_it_has_changed(job, parking):
    (job.home / "libraryrc").write_text("old")
    parking.install("lib", "SETTING = open('libraryrc').read()")
    parking.start("import lib\nseen = lib.SETTING")
    parking.parked()
    (job.home / "libraryrc").write_text("new")
    assert parking.restart()["seen"] == "new"


def test_compiled_code_finds_every_variable_that_the_script_sets(job, parking):
    """numpy's compiled modules may read any."""
    parking.install("lib", "import numpy")
    node = parking.start("os.environ['UNHEARD_OF'] = str(GENERATION)\nimport lib")
    parking.parked()
    assert parking.restart()["warm"] == [] and "the script set UNHEARD_OF otherwise" in node.output


# What `risky` does, what the script does before importing it, and the reason that is given.
DOUBTS = {
    "restart count": ("N = os.environ['TORCHELASTIC_RESTART_COUNT']", "", "it reads TORCHELASTIC_RESTART_COUNT"),
    "port": ("N = os.getenvb(b'MASTER_PORT')", "", "it reads MASTER_PORT"),
    "a signal handler": ("import signal; signal.signal(signal.SIGUSR2, print)", "", "it changes a signal's handler"),
    "the root logger": ("import logging; logging.basicConfig()", "", "it changes the root logger"),
    "a limit": ("sys.setrecursionlimit(5000)", "", "it changes the interpreter's limits"),
    "another library": ("import lib; lib.time = print", "", "it changes lib.time"),
    "own code": ("try: import mine\nexcept BaseException: pass", "", "it imports mine, which is your own code"),
}


@pytest.mark.parametrize("case", DOUBTS)
def test_an_import_in_doubt_is_left_to_the_rank_with_all_that_follow(parking, case):
    library, before, reason = DOUBTS[case]
    parking.install("risky", library)
    parking.install("later")
    (parking.job.home / "mine.py").touch()
    parking.job.env["PYTHONPATH"] += f":{parking.job.home}"
    node = parking.start(f"import lib\n{before}\nimport risky, later")
    parking.parked()
    node.says(f"standbys leave out risky and the imports after it: {reason}")
    assert parking.restart()["warm"] == ["lib"]


def test_an_import_that_makes_a_cuda_context_is_left_out(job, parking):
    (job.home / "driver.c").write_text("""
        static int active;
        int cuDevicePrimaryCtxRetain(void) { active = 1; return 0; }
        int cuDeviceGetCount(int *count) { *count = 2; return 0; }
        int cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *is) { *is = gpu == 1 && active; return 0; }
        int cuCtxGetCurrent(void **context) { *context = 0; return 0; }
    """)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-odriver.so", "driver.c"], cwd=job.home, check=True
    )
    parking.install("lib", "import ctypes; DRIVER = ctypes.CDLL('./driver.so')")
    parking.install(
        "risky", "import lib; lib.DRIVER.cuDevicePrimaryCtxRetain(); open('user', 'w').write(str(os.getpid()))"
    )
    node = parking.start("import lib, risky")
    parking.parked()
    node.says("standbys leave out risky and the imports after it: it makes a CUDA context")
    assert (job.home / "user").read_text() != str(parking.ready(0)["pid"])
    assert not os.path.exists(f"/proc/{(job.home / 'user').read_text()}/fd/0"), "the standby that made it lives on"
    assert parking.restart()["warm"] == ["lib"]


@pytest.mark.parametrize("where", [".", "project"], ids=["beside the script", "editable install"])
def test_the_users_own_code_is_never_preloaded_and_a_warm_rank_runs_its_first_version(job, parking, where):
    mine = job.home / where / "mine.py"
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("import lib, os\nopen('loads', 'a').write('+')\nVERSION = 1")
    (parking.site / "project.pth").write_text(str(job.home / "project"))
    (parking.site / "sitecustomize.py").write_text("import os, site; site.addsitedir(os.path.dirname(__file__))")
    parking.start("import mine\nseen = mine.VERSION")
    parking.parked()
    assert (job.home / "loads").read_text() == "+"
    assert parking.restart()["warm"] == ["lib"]
    parking.parked(generation=1)
    mine.write_text("import lib\nVERSION = 2")
    rank = parking.restart(1)
    assert (rank["seen"], rank["warm"]) == (1, ["lib"])


@pytest.mark.parametrize("change", ["upgraded", "installed", "shadowed"])
def test_a_change_of_packages_discards_the_standbys(job, parking, change):
    parking.install("lib", "try: from extra import VERSION\nexcept ImportError: VERSION = 1")
    node = parking.start("import lib\nseen = lib.VERSION")
    parking.parked()
    files = {
        "upgraded": parking.site / "lib.py",
        "installed": parking.site / "extra.py",
        "shadowed": job.home / "lib.py",
    }
    files[change].write_text("VERSION = 2")
    ftctl(job, "restart")
    job.until(lambda: len(job.notes("ready")) == 2)
    rank = job.notes("ready")[1]
    assert (rank["warm"], rank["seen"]) == ([], 2)
    node.says(
        {"upgraded": "taking up the changes to", "installed": "site-packages has", "shadowed": "a lib of its own"}[
            change
        ]
    )


@pytest.mark.parametrize(("first", "generation"), [("pass", 1), ("os.mkdir(f'run-{GENERATION}')", 2)])
def test_a_variable_that_only_a_later_generation_sets_still_takes_effect(job, parking, first, generation):
    """A script that has left a trace by then is not run twice in one generation."""
    parking.install("lib", "MODE = os.getenv('MODE')")
    script = f"""
        import os, time, ftrun.worker
        GENERATION = int(os.environ["FTRUN_GENERATION"])
        {first}
        if GENERATION: os.environ["MODE"] = "resumed"
        import lib
        ftrun.worker.heartbeat()
        while not (GENERATION or os.path.exists("crash")): time.sleep(0.05)
        print("generation", GENERATION, lib.MODE)
        os._exit(not GENERATION)
    """
    node = job.start("--max-restarts=1", job.script(script, prelude=""))
    parking.parked()
    job.touch("crash")
    assert node.exit_code() == 0 and f"generation {generation} resumed" in node.output
    assert "a rank starts cold: the script set MODE otherwise than last time before it imported lib" in node.output


def test_a_standby_that_was_planned_in_the_middle_of_a_slow_import_has_the_whole_library(job, parking):
    (parking.site / "later").mkdir()
    (parking.site / "later/part.py").touch()
    (parking.site / "later/__init__.py").write_text(
        "import os, sys, time, later.part\n"
        "while 'standby' not in open('/proc/self/cmdline').read() and not os.path.exists('go'): time.sleep(0.05)"
    )
    parking.start("import lib, later\nseen = hasattr(later, 'part')")
    parking.parked()
    job.touch("go")
    rank = parking.restart()
    assert (rank["warm"], rank["seen"]) == (["lib"], True)


def test_a_library_that_was_never_asked_for_does_not_run_the_script_again_at_exit(job, parking):
    parking.install("lib", "import atexit; atexit.register(__import__, 'lib')")
    node = parking.start("if GENERATION: os.chdir('/'); sys.exit()\nimport lib")
    parking.parked()
    job.touch("crash-0")
    assert node.exit_code() == 0
    assert len(job.notes(generation=1)) == 1


def test_a_file_that_a_warm_rank_leaves_open_is_flushed(job, parking):
    parking.install("lib", "")
    leaves_it_open = "out = open('result', 'w'); out.write('all'); cycle = lambda: out; sys.exit()"
    node = parking.start(f"import lib\nif GENERATION: {leaves_it_open}")
    parking.parked()
    job.touch("crash-0")
    assert node.exit_code() == 0 and job.journal("standby", state="woken")
    assert (job.home / "result").read_text() == "all"


def test_the_checkpoint_reaches_a_warm_ranks_arguments(job, parking):
    body = "import lib\nGENERATION or save('saves/epoch-1.pt')\nseen = [sys.argv[1:], os.environ['FTRUN_RESUME_FROM']]"
    parking.start(body, "--checkpoint-dir=saves", "--resume-arg=--from={}")
    parking.parked()
    rank, path = parking.restart(), str(job.home / "saves/epoch-1.pt")
    assert (rank["warm"], rank["seen"]) == (["lib"], [[f"--from={path}"], path])


VIEW = """
import gc, json, multiprocessing, os, signal, sys, threading, time
import lib
from ftrun.worker import heartbeat

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        spawned = pool.apply(os.getenv, ["FTRUN_GENERATION"]) == os.environ["FTRUN_GENERATION"]
    status = dict(row.split(":") for row in open("/proc/self/status"))
    print(json.dumps([
        sys.argv, sys.orig_argv, sys.path, __file__, __package__, sorted(globals()), spawned, sorted(os.environ),
        [each.name for each in threading.enumerate()], [status[each] for each in ("SigBlk", "SigIgn", "SigCgt")],
        open("/proc/self/cmdline").read(), len(os.listdir("/proc/self/fd")), os.getsid(0) == os.getpid(),
        any(each is lib.fail for each in gc.get_objects()),
    ]))
    heartbeat()
    while not os.path.exists("crash"):
        time.sleep(0.05)
    lib.fail()
"""


@pytest.mark.parametrize("target", [["view.py"], ["-m", "view"]], ids=["script", "module"])
def test_main_spawn_signals_and_tracebacks_are_as_in_a_cold_rank(job, parking, target):
    parking.install("lib", "def fail(): raise ValueError('the end')")
    job.script(VIEW, name="view.py", prelude="")
    node = job.start("--max-restarts=1", "--log-dir=logs", "--redirects=3", *target, "a b", "-m")
    parking.parked()
    job.touch("crash")
    assert node.exit_code() == 1
    assert job.journal("standby", state="woken")
    assert not job.journal("standby", state="cold")
    for stream, words in {"stdout": '"a b"', "stderr": "ValueError: the end"}.items():
        cold, warm = (path.read_text() for path in sorted(job.home.glob(f"logs/*/attempt_*/0/{stream}.log")))
        assert warm == cold
        assert words in warm


def test_a_library_that_is_not_listed_is_never_imported_twice_and_costs_the_listed_nothing(job, parking):
    parking.install("project", "open('metrics.csv', 'a').write('header'); import lib")
    parking.start("import project")
    parking.parked()
    assert (job.home / "metrics.csv").read_text() == "header"
    assert parking.restart()["warm"] == ["lib"]


@pytest.mark.parametrize(
    ("late", "seen", "reason"),
    [
        ("pass", [False, None, 0], None),
        ("os.environ['MODE'] = 'eager'", [False, "eager", 0], "set MODE otherwise"),
        ("os.sched_setaffinity(0, [max(CPUS)])", [False, None, 1], "chose other CPUs"),
    ],
    ids=["the same", "a variable", "pinning"],
)
def test_a_lazy_part_meets_what_the_script_has_set_by_then(job, parking, late, seen, reason):
    if "affinity" in late and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    (parking.site / "later").mkdir()
    (parking.site / "later/__init__.py").touch()
    for name in "abc":  # a smaller part would not be preloaded
        (parking.site / f"later/{name}.py").touch()
    lazy = "import os; from . import a, b, c; MODE = os.getenv('MODE'); CPUS = os.sched_getaffinity(0)"
    (parking.site / "later/lazy.py").write_text(lazy)
    node = parking.start(f"""
        import lib, later
        CPUS, early = os.sched_getaffinity(0), hasattr(later, "lazy") or "later.lazy" in sys.modules
        if GENERATION: {late}
        import later.lazy
        seen = [early, later.lazy.MODE, int(later.lazy.CPUS != CPUS)]
    """)
    parking.parked()
    rank = parking.restart()
    assert (rank["seen"], rank["warm"]) == (seen, [] if reason else ["lib"])
    assert reason is None or reason in node.output


def test_ftctl_shows_which_restarts_were_warm(job, parking):
    parking.install("lib", "MODE = os.getenv('MODE')")
    parking.start("if GENERATION == 2: os.environ['MODE'] = 'other'\nimport lib")
    for generation in range(2):
        parking.parked(generation=generation)
        parking.restart(generation)
    job.until(lambda: job.journal("standby", state="cold"))
    assert [generation["warm_ranks"] for generation in status(job)["generations"][:3]] == [0, 1, 0]


def test_a_rank_that_has_met_its_peers_never_starts_again_alone(job, parking):
    parking.install("lib", "MODE = os.getenv('MODE')")
    body = """
        import socket
        connection = socket.socket()
        meet()
        if GENERATION and RANK == 0:
            os.environ["MODE"] = "resumed"
        import lib
        seen = lib.MODE
    """
    node = parking.start(body, "--nproc-per-node=2", "--max-restarts=1")
    parking.parked(2)
    job.touch("crash-0")
    assert parking.ready(2)["seen"] == "resumed"
    assert len(job.notes(generation=1, rank=0)) == 1
    job.touch("finish")
    assert node.exit_code() == 0 and "must start cold, and its peers with it" in node.output


def test_a_folder_that_a_library_puts_on_the_path_is_not_taken_for_the_scripts(job, parking):
    (job.home / "vendor").mkdir()
    (job.home / "vendor/optional.py").touch()
    parking.install("risky", "import importlib.util; importlib.util.find_spec('optional'); sys.path.append('vendor')")
    node = parking.start("import risky, lib")  # as setuptools adds its vendored packages
    parking.parked_with_all()
    assert parking.restart()["warm"] == ["risky", "lib"] and "cold" not in node.output


HOW_IT_IMPORTS = {
    "added the import hook Finder": "class Finder: find_spec = lambda *_: None\nsys.meta_path.insert(0, Finder())",
    "put optional on its path": "sys.path.append('vendor')",
}


@pytest.mark.parametrize("reason", HOW_IT_IMPORTS)
def test_a_script_that_changes_how_imports_work_does_them_itself(job, parking, reason):
    (job.home / "vendor").mkdir()
    (job.home / "vendor/optional.py").touch()
    parking.install("lib", "import importlib.util; HAS_IT = bool(importlib.util.find_spec('optional'))")
    node = parking.start(f"{HOW_IT_IMPORTS[reason]}\nimport lib\nseen = lib.HAS_IT")
    parking.parked()
    again = parking.restart()
    assert (again["seen"], again["warm"]) == (parking.ready(0)["seen"], [])
    assert reason in node.output
