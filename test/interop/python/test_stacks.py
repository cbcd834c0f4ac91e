"""Python's stacks in timeouts and dumps: where a rank is now, and where each call came from."""

import json
import re
import sys
import textwrap

import pytest

PROLOGUE = """\
import atexit, contextlib, ctypes, faulthandler, json, os, queue, re, signal, sys, threading, time
from pathlib import Path
import tutti

def own_dump(team):
    team.dump(path := f"dump{os.getpid()}.json")
    return json.loads(Path(path).read_text())

def last_stack(team):
    return own_dump(team)["entries"][-1]["stack"]

"""


def write(shell, name, body):
    """Returns the program, and a function that gives "FILE:LINE:" of the line with some words."""
    path = shell.folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (PROLOGUE + textwrap.dedent(body)).splitlines()
    path.write_text("\n".join(lines))

    def place(words):
        (number,) = [index + 1 for index, line in enumerate(lines) if words in line]
        return f"{path}:{number}:"

    return path, place


def output_of(shell, *arguments):
    return json.loads(shell.run(sys.executable, *arguments, DUMP_DIR="dumps").stdout)


def test_a_timeout_shows_where_the_missing_rank_is_stuck(shell):
    program, place = write(
        shell,
        "train.py",
        """
        def sleep():
            time.sleep(600)

        def spin():
            while True: pass

        def lock():
            queue.Queue().get()

        def hold_the_gil():
            ctypes.PyDLL(None).pause()

        WAYS = [sleep, spin, lock, hold_the_gil]
        world = tutti.init()
        pairs = [world.split(0 if world.rank in (0, r + 1) else -1) for r in range(len(WAYS))]
        if world.rank > 0:
            Path(f"up{os.getpid()}").touch()
            WAYS[world.rank - 1]()
        while len(list(Path().glob("up*"))) < len(WAYS):
            time.sleep(0.01)
        for pair in pairs:
            try:
                pair.barrier(timeout=0.3)
            except TimeoutError as error:
                print(error, flush=True)
        for path in Path().glob("up*"):
            os.kill(int(path.name[2:]), signal.SIGKILL)
        """,
    )
    done = shell.tutti("run", "-n", 5, sys.executable, program, DUMP_DIR="dumps", status=None)
    caller = re.escape(f", from {place('WAYS[world.rank')} <module>. ")
    expected = [
        re.escape(f"{place('sleep(600)')} sleep"),
        re.escape(f"{place('while True')} spin"),
        re.escape(f"{place('.get()')} lock") + r" \(in threading\.py:\d+: wait\)",
        re.escape(f"{place('.pause()')} hold_the_gil"),
    ]
    errors = done.stdout.splitlines()
    assert len(errors) == len(expected), done.stderr
    for rank, (error, line) in enumerate(zip(errors, expected, strict=True), 1):
        assert re.search(f"Rank {rank} is outside Tutti, now at {line}{caller}", error)


def test_a_dump_has_the_main_thread_first_and_the_others_briefly(shell):
    program, place = write(
        shell,
        "train.py",
        r"""
        def recurse(depth):
            return recurse(depth - 1) if depth else watch()

        def watch():
            while not re.search(r": wait\n.*: get\n", stack := own_dump(world)["present_stack"]):
                pass
            results.put(stack)

        world, results = tutti.init(), queue.Queue()
        (thread := threading.Thread(target=recurse, args=[20])).start()
        print(json.dumps([results.get(), thread.native_id]))
        """,
    )
    stack, thread = output_of(shell, program)
    main, within, other = (part.splitlines() for part in stack.split("\n\n"))
    assert len(main) == 1 and main[0].startswith(f"{place('results.get()')} <module> (in ")
    assert [line.split(": ")[-1] for line in within] == ["within that line:", "wait", "get"]
    assert other == [
        f"thread {thread}:",
        f"{place('team.dump(')} own_dump",
        f"{place('while not re')} watch",
        f"{place('if depth')} recurse",
    ]


def test_any_name_and_any_line_are_shown_alike_now_and_in_the_record(shell):
    program, _ = write(
        shell,
        "train.py",
        r"""
        class Name(str):
            pass

        world, stacks = tutti.init(stacks=True), []
        source = "x = 1\n" * 3000 + "\n" * 70000 + "world.barrier(); dump = own_dump(world)"
        code = compile(source, "", "exec")
        for name in json.loads(sys.argv[1]):
            exec(code.replace(co_filename=Name(name) if name == "sub" else name, co_name="fé"))
            stacks.append([dump["entries"][-1]["stack"], dump["present_stack"].split("\n", 1)[1]])
        print(json.dumps(stacks))
        """,
    )
    names = {name: name for name in ("é.py", "€.py", "🎻.py", "%s%n", "sub")}
    names |= {"a\udcff.py": "a?.py", "a\n\n\x1b[2J\x9b.py": "a???[2J??.py"}
    *stacks, (long, _) = output_of(shell, program, json.dumps([*names, "€" * 5000]))
    for shown, (recorded, present) in zip(names.values(), stacks, strict=True):
        assert recorded.split("\n")[0] == present.split("\n")[0] == f"{shown}:73001: fé"
    assert set(long) == {"€"}


FRAMEWORK = """
    def fit(world):
        with contextlib.ExitStack() as stack:
            stack.callback(world.barrier)

    def main():
        fit(world := tutti.init(stacks=True))
        print(json.dumps(last_stack(world)))
"""


def test_a_recorded_stack_leads_with_the_users_line_and_not_a_frameworks(shell):
    write(shell, "site-packages/framework.py", FRAMEWORK)
    program, place = write(
        shell,
        "torch/train.py",
        """
        def train(world):
            framework.fit(world)

        sys.path.append("site-packages")
        import framework
        train(world := tutti.init(stacks=True))
        print(json.dumps(last_stack(world)))
        """,
    )
    assert output_of(shell, program).splitlines() == [
        f"{place('framework.fit')} train",
        f"{place('train(world :=')} <module>",
    ]


@pytest.mark.parametrize("start", [["bin/train"], ["-m", "starter"]], ids=["script", "module"])
def test_an_installed_program_leads_with_its_own_line(shell, start):
    _, place = write(shell, "site-packages/framework.py", FRAMEWORK)
    for name in ("bin/train", "site-packages/starter.py"):
        write(shell, name, "import framework; framework.main()")
    shell.environment["PYTHONPATH"] += f":{shell.folder}/site-packages"
    assert output_of(shell, *start).startswith(f"{place('ExitStack')} fit\n")


def test_reading_does_a_busy_process_no_harm_up_to_its_exit(shell):
    program, _ = write(
        shell,
        "train.py",
        r"""
        def numbers(depth):
            yield from numbers(depth - 1) if depth else range(3)

        def recurse(depth):
            return recurse(depth - 1) if depth else eval("sum(numbers(5))")

        def watch():
            for _ in range(150):
                stacks.append(own_dump(world)["present_stack"].split("\n\n")[0])

        def churn():
            while watcher.is_alive():
                (brief := threading.Thread(target=recurse, args=[300])).start()
                recurse(30)
                brief.join()

        def handlers():
            return [line for line in open("/proc/self/status") if line.startswith("SigCgt")]

        faulthandler.register(signal.SIGUSR1)
        threading.Thread().start()  # glibc takes a signal for the first one
        before = handlers()
        world, stacks = tutti.init(settings={"TEAM_LIBS": "shm"}), []
        sys.setswitchinterval(1e-4)
        (watcher := threading.Thread(target=watch)).start()
        churn()
        assert handlers() == before
        print(json.dumps(stacks))
        atexit.register(world.abort, "so that the stack is read as Python shuts down")
        """,
    )
    stacks = output_of(shell, program)
    whole = [stack for stack in stacks if stack.rstrip().endswith(": <module>")]
    assert len(whole) > 0.9 * len(stacks) == 0.9 * 150


def test_a_forked_child_shows_its_own_stack(shell):
    program, place = write(
        shell,
        "train.py",
        """
        def child():
            print(json.dumps(own_dump(tutti.init(settings=ONLY_SHM))["present_stack"]), flush=True)
            os._exit(0)

        def fork():
            world.abort("so that the stack is being read")
            os.waitpid(os.fork() or child(), 0)

        world = tutti.init(settings=(ONLY_SHM := {"TEAM_LIBS": "shm"}))
        (thread := threading.Thread(target=fork)).start()
        thread.join()
        """,
    )
    stack = output_of(shell, program)
    assert stack.splitlines()[1] == f"{place('print(json')} child" and "thread " not in stack
