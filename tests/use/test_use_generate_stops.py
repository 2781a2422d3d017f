"""`generate` goes on where it was stopped, and harms no file that is not its own."""

import multiprocessing
import os
import random
import shutil
import signal
import time
import weakref

import pytest
import tiny
from generate_helpers import PETS, function, jsonl, rows_in

from fa2_recipes import cli, generate
from fa2_recipes.bulk import job, journal
from fa2_recipes.errors import InputError, Stopped
from fa2_recipes.generation import answering

ROWS = [row | {"id": at, "note": 'é, "x"\n'} for at, row in enumerate(PETS * 4)]


@pytest.fixture
def flags(routed, tmp_path):
    """At this temperature the answers differ in length, so that rows end out of order."""
    files = {"data": jsonl(tmp_path / "in.jsonl", ROWS), "output": tmp_path / "out.jsonl"}
    return files | {"run": routed, "temperature": 1.5, "max_new_tokens": 6}


@pytest.fixture
def asked(monkeypatch):
    """The places of the rows that were given to the model, and of those that it has answered.

    It is stopped as by Ctrl-C once `stop_after` rows are answered.
    """
    seen, real = {"given": [], "answered": [], "stop_after": None}, answering.generate

    def watched(*args, seeds, finished, progress, **options):
        def note(at, answer):
            seen["answered"].append(seeds[at][1])
            finished(at, answer)

        def stop(left):
            progress(left)
            if seen["stop_after"] and len(seen["answered"]) >= seen["stop_after"]:
                seen["stop_after"] = None
                raise KeyboardInterrupt

        seen["given"] = [seed[1] for seed in seeds]
        return real(*args, seeds=seeds, finished=note, progress=stop, **options)

    monkeypatch.setattr(answering, "generate", watched)
    return seen


@pytest.fixture
def stopped(command, asked):
    def run(**flags):
        asked["stop_after"] = 1
        with pytest.raises(Stopped, match="same command goes on"):
            command(generate, **flags)
        return list(asked["answered"])

    return run


def unbroken(command, flags):
    output = flags["output"].with_stem("unbroken")
    command(generate, **flags | {"output": output})
    return output.read_bytes()


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_no_row_is_answered_twice_and_a_torn_line_is_completed(command, flags, stopped, asked, suffix):
    output = flags["output"] = flags["output"].with_suffix(suffix)
    done = stopped(**flags)
    assert done != list(range(len(done)))
    wanted = unbroken(command, flags)
    if suffix != ".parquet":
        output.write_bytes(wanted[: wanted.index("é".encode()) + 1])
    assert f"{len(done)} of 24 rows are answered already" in command(generate, **flags).err
    assert sorted(done + asked["given"]) == list(range(24)) and output.read_bytes() == wanted
    assert b"over the" not in journal.path_of(output).read_bytes()
    with pytest.raises(Stopped, match="all its answers already") as stop:
        command(generate, **flags)
    assert stop.value.exit_code == 0


def test_other_flags_or_weights_do_not_go_on(command, flags, stopped, run_of, asked):
    stopped(**flags)
    for change, cause in [
        ({"seed": 1}, "--seed was 42"),
        ({"max_new_tokens": 7, "system_prompt": "a"}, "--system_prompt was left out, and --max_new_tokens was 6"),
        ({"run": run_of("sft")}, "the model was another"),
    ]:
        with pytest.raises(InputError, match=cause):
            command(generate, **flags | change)
    command(generate, **flags | {"seed": 1, "overwrite": True})
    assert len(asked["given"]) == len(rows_in(flags["output"])) == 24
    with pytest.raises(InputError, match="exists"):
        command(generate, **flags)


def test_only_rows_without_an_answer_may_change(command, flags, stopped):
    done = stopped(**flags)
    later = max(set(range(24)) - {*done})
    jsonl(flags["data"], [row | {"note": ""} if row["id"] == done[0] else row for row in ROWS])
    with pytest.raises(InputError, match=f"line {done[0] + 1} has changed since it was answered"):
        command(generate, **flags)
    jsonl(flags["data"], ROWS[: max(done)])
    with pytest.raises(InputError, match="has lost 1 rows"):
        command(generate, **flags)
    jsonl(flags["data"], [row | {"prompt": "a dog"} if row["id"] == later else row for row in ROWS] + PETS)
    command(generate, **flags)
    assert flags["output"].read_bytes() == unbroken(command, flags)


def test_a_reward_that_fails_or_keeps_nothing_costs_no_answer(command, flags, asked, tmp_path):
    flags |= {"keep": "best", "reward": function(tmp_path, "[-len(one) for one in replies]")}
    with pytest.raises(InputError, match="No prompt is kept; 24 have no good answer"):
        command(generate, **flags)
    with pytest.raises(InputError, match="ZeroDivisionError"):
        command(generate, **flags | {"reward": function(tmp_path, "1 / 0", "broken")})
    command(generate, **flags | {"min_reward": -4})
    assert len(asked["answered"]) == 24
    assert flags["output"].read_bytes() == unbroken(command, flags | {"min_reward": -4})


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_file_that_is_not_ours_stays(command, flags, stopped, suffix):
    output = flags["output"] = flags["output"].with_suffix(suffix)
    output.write_text("mine")
    with pytest.raises(InputError, match="exists"):
        command(generate, **flags)
    stopped(**flags | {"overwrite": True})
    output.write_text("edited meanwhile")
    with pytest.raises(InputError, match="Move or delete it"):
        command(generate, **flags)
    assert output.read_text() == "edited meanwhile"
    output.unlink()
    assert "answered already" in command(generate, **flags).err and len(rows_in(output)) == 24


def test_the_output_is_never_an_input(command, flags, stopped, tmp_path):
    (tmp_path / "link.jsonl").hardlink_to(flags["data"])
    for change in ({"output": flags["data"]}, {"output": tmp_path / "link.jsonl"}):
        with pytest.raises(InputError, match="also read by --data"):
            command(generate, **flags | change | {"overwrite": True})
    (tmp_path / "link.jsonl").unlink()
    stopped(**flags | {"data": tmp_path})
    flags["output"].touch()
    command(generate, **flags | {"data": tmp_path})
    assert len(rows_in(flags["output"])) == 24


def test_the_answers_to_private_rows_are_private(command, flags):
    flags["data"].chmod(0o600)
    command(generate, **flags)
    assert {path.stat().st_mode & 0o777 for path in flags["output"].parent.iterdir()} == {0o600}


def test_only_one_share_of_the_rows_is_in_memory(command, flags, monkeypatch):
    alive, counts, save = weakref.WeakSet(), [], journal.Journal.save
    monkeypatch.setitem(job._ANSWERS, "cpu", 4)
    monkeypatch.setattr(
        journal.Journal, "save", lambda *args: (save(*args), alive.add(args[1]), counts.append(len(alive)))
    )
    command(generate, **flags | {"max_new_tokens": 1})
    assert len(rows_in(flags["output"])) == 24 and max(counts) <= 8


def started(flags):
    process = multiprocessing.get_context("fork").Process(
        target=cli.run, args=(generate.main, generate.Config, tiny.argv(**flags))
    )
    process.start()
    return process


def saved_rows(output, scratch):
    """Counted in a copy, so that the next command finds the files as the kill left them."""
    shutil.rmtree(scratch, ignore_errors=True)
    shutil.copytree(output.parent, scratch)
    with journal.opened(scratch / output.name) as progress:
        return None if progress.note("finished") else len(progress)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_kills_at_any_moment_lose_and_double_no_row(command, flags, tmp_path, monkeypatch, suffix):
    monkeypatch.setitem(job._ANSWERS, "cpu", 16)
    output = flags["output"] = tmp_path / "out" / f"out{suffix}"
    jsonl(flags["data"], [row | {"id": at} for at, row in enumerate(ROWS * 6)])
    wanted, rng, counts = unbroken(command, flags), random.Random(0), [0]
    has_begun, save = multiprocessing.RawValue("b"), journal.Journal.save
    monkeypatch.setattr(journal.Journal, "save", lambda *args: (save(*args), setattr(has_begun, "value", 1)))
    for _ in range(5):
        has_begun.value = 0
        process = started(flags)
        while process.is_alive() and not has_begun.value:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.join()
        written = output.read_bytes() if output.exists() else b""
        if (count := saved_rows(output, tmp_path / "copy")) is None:
            break
        assert process.exitcode == -signal.SIGKILL and wanted.startswith(written)
        assert count >= max(counts[-1], written.count(b"over the") if suffix != ".parquet" else 0)
        counts.append(count)
    else:
        assert f"{counts[-1]} of 144 rows are answered already" in command(generate, **flags).err
    assert output.read_bytes() == wanted and counts[-1] > 0


@pytest.mark.slow
def test_a_second_command_on_the_same_output_is_refused(command, flags):
    jsonl(flags["data"], ROWS * 100)
    process = started(flags)
    while not flags["output"].exists():
        assert process.is_alive()
        time.sleep(0.01)
    os.kill(process.pid, signal.SIGSTOP)
    try:
        before = flags["output"].read_bytes()
        with pytest.raises(InputError, match="Another command is writing"):
            command(generate, **flags | {"overwrite": True})
        assert flags["output"].read_bytes() == before
    finally:
        process.kill()
        process.join()
