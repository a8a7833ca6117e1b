"""What the benchmarks do with their workers, and with one that dies. The workers are stand-ins."""

import argparse
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

pytest.importorskip("triton")  # the decoders' attention op is a Triton kernel

from benchmarks import entrant, gputime, harness, race, sizes
from benchmarks.entrant import Entrant
from benchmarks.workers import Failure, Worker

DIED = Failure("the process died with status -9")


@pytest.fixture
def results(monkeypatch):
    monkeypatch.setattr(harness.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(harness.torch.cuda, "get_device_name", lambda: "card")
    return harness.Results(None)


@pytest.fixture
def serve(monkeypatch):
    """Has `answer(function, *args)` stand for every call in a module's workers. One that answers `DIED` stays dead."""

    def serve(module, answer):
        class Fake(Worker):
            def __init__(self, caches=None):
                self.alive, self.caches = True, caches
                workers.append(self)

            def submit(self, function, *args):
                self.answer = answer(function, *args) if self.alive else DIED
                self.alive = self.answer is not DIED

            def result(self, seconds):
                return self.answer

            def stop(self):
                self.alive = False

        def spread(function, jobs, *args, **kwargs):
            return [(job, worker := Fake(), worker.call(function, job)) for job in jobs]

        workers, pool = [], SimpleNamespace(start=Fake, spread=spread)
        monkeypatch.setattr(module, "Pool", lambda **_: nullcontext(pool))
        return workers

    return serve


@pytest.mark.parametrize(
    ("fatal", "failed"),
    [((sizes.timed, 20), [20]), ((sizes.enter, "blocks", False, [70]), [70])],
    ids=["while timed", "while compiling"],
)
def test_a_dead_worker_costs_only_its_own_size(fatal, failed, serve, results, capsys):
    def answer(*call):
        if call == fatal and not deaths:
            deaths.append(call)
            return DIED
        return {sizes.timed: 5.0, sizes.record: {"reserved_mib": 2.0}}.get(call[0])

    deaths = []
    serve(sizes, answer)
    sizes.measure("blocks", argparse.Namespace(calls=4, rounds=3, patience=1), results)
    rows = [row for row in results.rows if "size" in row]
    assert [row["size"] for row in rows if row.get("failed") == DIED.summary] == failed and results.exit_status == 1
    assert sum(row.get("range_us") == 5.0 for row in rows) == 9
    assert "geometric mean 1.00" in (printed := capsys.readouterr().out) and "largest alone" in printed


def test_the_memory_is_shown_even_if_no_size_was_timed(serve, results, capsys):
    serve(sizes, lambda function, *args: {"reserved_mib": 2.0} if function is sizes.record else DIED)
    sizes.measure("blocks", argparse.Namespace(calls=4, rounds=3, patience=1), results)
    assert "largest alone" in capsys.readouterr().out and results.exit_status == 1


def test_a_pair_that_fails_while_timed_is_stopped_and_the_race_goes_on(serve):
    def answer(function, what):
        if what is not Entrant.time_round:
            return {"error": 0.0}
        alive.append(sum(worker.alive for worker in workers))
        return next(times)

    full, alive = Failure("out of memory"), []
    times, workers = iter([1.0, 5.0, full, 7.0, 9.0]), serve(race, answer)
    pairs = [("chain", "inductor"), ("chain", "fxpasses")]
    outcomes = race.run_heat(pairs, argparse.Namespace(jobs=1, memory=80, patience=1, rounds=3))
    assert outcomes == {pairs[0]: full, pairs[1]: {"error": 0.0, "us": 7.0, "us_min": 5.0}}
    assert alive == [2, 2, 2, 1, 1]


def test_compilers_take_turns_in_alternating_order_and_one_that_failed_takes_none(serve, results):
    def answer(function, job):
        if function is gputime.prepare:
            return Failure("no") if job[1] == "b" else None
        order.append(job[1])
        return {"us": len(order), "error": 0.0}

    order, case = [], gputime.Case("case", abs, tuple, ())
    serve(gputime, answer)
    ((_, rows),) = gputime.time_cases({case: list("abc")}, argparse.Namespace(jobs=1, patience=1), results)
    assert "".join(order) == "accaacca" and (rows["a"]["us"], rows["b"]["failed"]) == (4.5, "no")


def test_starts_run_one_by_one_once_all_have_entered_and_share_their_contenders_caches(serve):
    def answer(function, *args):
        log.append(args[-1])
        return {"alive": sum(worker.alive for worker in workers)} if function is entrant.ask else None

    log, workers = [], serve(entrant, answer)
    jobs = {("cold", "a"): min, ("cold", "b"): max, ("warm", "a"): sum}
    assert [row["alive"] for _, _, row in entrant.one_by_one(dict, jobs, patience=1)] == [3, 2, 1]
    assert log == ["a", "b", "a", min, max, sum] and [worker.caches for worker in workers] == ["a", "b", "a"]
