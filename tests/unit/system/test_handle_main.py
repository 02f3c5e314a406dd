"""State savers and the multiprocessing context. Scripts run as `__main__`, as a user's do."""

import json
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from coachlite import StateSaver, enable_interactive_mode, get_context, handle_main, handle_test_main
from coachlite.system import state

PRELUDE = """
import dataclasses, json, os, sys
from coachlite.system.context import get_context
from coachlite.system.state import StateSaver, enable_interactive_mode, handle_main

# Only the saver ever names this variable, so nothing else can have carried it.
class Saver(StateSaver):
    def collect_state(self):
        return sys.secret

    def restore_state(self, state):
        sys.secret = state

def seen(*_):
    return getattr(sys, "secret", "missing")

context = get_context()
"""


def run_script(text, prelude=PRELUDE):
    """What the script printed, as JSON."""
    Path("script.py").write_text(prelude + text)
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


class Constant(StateSaver):
    def __init__(self, value=None):
        self.value = value

    def collect_state(self):
        return self.value

    def restore_state(self, state):
        pass


@pytest.mark.parametrize("handle", [handle_main, handle_test_main])
def test_main_gets_its_arguments_and_returns_its_output(handle):
    assert handle(lambda a, *, b: (a, b), 1, b=2, extra_state_savers=[Constant()]) == (1, 2)


def test_savers_do_not_pile_up():
    outer, inner = Constant(), Constant()

    def nested():
        return handle_main(state.extra_savers, extra_state_savers=[inner, outer])

    for _ in range(2):
        assert handle_main(nested, extra_state_savers=[outer]) == [outer, inner]
    with pytest.raises(ZeroDivisionError):
        handle_main(lambda: 1 / 0, extra_state_savers=[outer])
    assert state.extra_savers() == []
    enable_interactive_mode([outer])
    enable_interactive_mode([inner])
    assert state.extra_savers() == [inner]
    enable_interactive_mode()


def test_a_saver_class_in_place_of_an_instance_is_refused():
    with pytest.raises(TypeError, match="StateSaver instances"):
        handle_main(print, extra_state_savers=[Constant])


@pytest.mark.parametrize("start", [lambda: get_context().Process().start(), lambda: get_context().Pool(1)])
def test_state_that_cannot_be_pickled_names_its_saver(start):
    with pytest.raises(pickle.PicklingError, match=r"Constant.*lock"):
        handle_main(start, extra_state_savers=[Constant(threading.Lock())])


def test_state_reaches_every_pool_method():
    results = run_script("""
def main():
    sys.secret = "at creation"
    with context.Pool(1) as pool:
        sys.secret = "later"
        return {
            "apply": [pool.apply(lambda: seen())],
            "apply_async": [pool.apply_async(lambda *, key: seen(), kwds={"key": 1}).get()],
            "map": pool.map(lambda _: seen(), [0]),
            "map_async": pool.map_async(seen, [0]).get(),
            "starmap": pool.starmap(seen, [(0, 1)]),
            "starmap_async": pool.starmap_async(seen, [(0, 1)]).get(),
            "imap": list(pool.imap(seen, [0], chunksize=2)),
            "imap_unordered": list(pool.imap_unordered(seen, [0])),
        }

if __name__ == "__main__":
    print(json.dumps(handle_main(main, extra_state_savers=[Saver()])))
""")
    assert list(results.values()) == [["at creation"]] * 8


def test_initializers_and_replacement_workers_come_after_the_state():
    results = run_script("""
def initialize(queue):
    global FIRST_SEEN
    FIRST_SEEN = seen()
    queue.put(os.getpid())

FIRST_SEEN = None
enable_interactive_mode([Saver()])
sys.secret, queue = 1, context.SimpleQueue()
pool = context.Pool(1, initialize, [queue], maxtasksperchild=1)
sys.secret = 2
print(json.dumps([pool.map(lambda _: [FIRST_SEEN, seen()], [0, 1], 1), queue.get() != queue.get()]))
pool.close()
pool.join()
""")
    assert results == [[[1, 1], [1, 1]], True]


def test_a_process_gets_state_queues_and_pipes_and_is_no_fork():
    results = run_script("""
open("runs.txt", "a").write("x")  # the script has no guard
os.register_at_fork(before=lambda: print("forked"))

class Worker(context.Process):
    def run(self):
        with self.count.get_lock():
            self.count.value += 1
        self.queue.put([seen(), sys.local, hasattr(sys, "unsaved")])
        grandchild = get_context().Process(target=lambda pipe: pipe.send(seen()), args=(self.pipe,))
        grandchild.start()
        grandchild.join()

def main():
    class Local(StateSaver):
        collect_state = lambda self: lambda: "made in main"
        restore_state = lambda self, state: setattr(sys, "local", state())

    worker = Worker()
    worker.queue, worker.count, (near, worker.pipe) = context.Queue(), context.Value("i"), context.Pipe()
    sys.secret = sys.unsaved = "at start"
    handle_main(worker.start, extra_state_savers=[Local()])
    results = [worker.queue.get(timeout=60), near.recv(), worker.count.value]
    worker.join()
    return results

sys.secret = "before"
print(json.dumps(handle_main(main, extra_state_savers=[Saver()])))
""")
    assert results == [["at start", "made in main", False], "at start", 1]
    assert Path("runs.txt").read_text() == "x"


def test_a_scripts_globals_and_classes_behave_as_in_one_module():
    results = run_script("""
LEVEL = 1

class Config:
    level = 1

@dataclasses.dataclass
class Point:
    x: int

class LevelSaver(StateSaver):
    def collect_state(self):
        return 2

    def restore_state(self, state):
        global LEVEL
        LEVEL = Config.level = state

enable_interactive_mode([LevelSaver()])
with context.Pool(1) as pool:
    print(json.dumps([pool.apply(lambda: [LEVEL, Config.level]), pool.map(Point, [3]) == [Point(3)]]))
""")
    assert results == [[2, 2], True]


def test_a_failure_to_set_up_is_an_error_and_no_hang():
    restoring, exit_code, initializing, unpacking, afterwards = run_script("""
class Broken(Saver):
    def restore_state(self, state):
        raise OSError("no licence")

class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)

def error_of(pool, *arguments):
    try:
        pool.apply_async(seen, arguments).get(60)
    except (RuntimeError, ValueError) as error:
        return str(error)

def main():
    process = context.Process(target=print, args=("the target ran",))
    process.start()
    process.join()
    with context.Pool(1) as pool:
        return [error_of(pool), process.exitcode]

sys.secret = 1
results = handle_main(main, extra_state_savers=[Broken()])
with context.Pool(1, lambda: 1 / 0) as pool:
    results.append(error_of(pool))
with context.Pool(1) as pool:
    results += [error_of(pool, Unloadable()), pool.apply(abs, [-1])]
print(json.dumps(results))
""")
    assert "Broken" in restoring and "no licence" in restoring
    assert exit_code == 1
    assert "division by zero" in initializing
    assert "not a number" in unpacking and afterwards == 1


def test_built_in_savers_work_without_handle_main():
    Path("beside.py").write_text("")
    results = run_script(
        f"""
import json, logging, sys
import gymnasium
from coachlite import EnvironmentWrapper, EnvTypes, get_context
from coachlite.config.imports import import_entry

@EnvTypes.register("Scripted")
class Scripted(EnvironmentWrapper):
    pass

gymnasium.register("Scripted-v0", lambda: gymnasium.make("CartPole-v1"))
logging.getLogger("coachlite").setLevel(15)
import_entry({str(Path("beside.py").absolute())!r})

def look():
    return [
        int(gymnasium.make("Scripted-v0").action_space.n),
        EnvTypes().verify("SCRIPTED")[1].__name__,
        logging.getLogger("coachlite").level,
        [name for name in ("beside", "tensorflow") if name in sys.modules],
    ]

with get_context().Pool(1) as pool:
    print(json.dumps(pool.apply(look)))
""",
        prelude="",
    )
    assert results == [2, "Scripted", 15, ["beside"]]
