import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stallwatch.model.run import Attempt, Live
from stallwatch.reporting.accounting import account_for, last_seen
from stallwatch.reporting.chart import draw
from tests.reporting.samples import START, attempt, rescued, stall


def seconds(run):
    return {use: round(amount) for use, amount in account_for(run).seconds.items() if amount}


def test_a_hang_costs_noticing_restarting_and_replaying():
    assert seconds(rescued()) == {"training": 1000, "starting": 10, "noticing": 60, "restarting": 20, "replaying": 100}
    assert account_for(rescued()).goodput == pytest.approx(1000 / 1190)


def test_an_attempt_that_gets_no_further_is_all_replay():
    run = rescued(
        ended=START + 655,
        attempts=[attempt(0, 0, 0, 400, 475), attempt(1, 480, 300, 400, 655)],
        incidents=[stall(), stall(number=2, attempt=1, time=START + 650, action="stop")],
    )
    assert seconds(run) == {
        "training": 400, "starting": 10, "noticing": 120, "restarting": 20, "replaying": 100, "afterwards": 5,
    }  # fmt: skip


def test_the_time_between_a_stop_and_a_continue_is_no_loss():
    attempts = [attempt(0, 0, 0, 400, 475), attempt(1, 9000, 400, 500, 9115)]
    run = rescued(ended=START + 9115, attempts=attempts, incidents=[stall(action="stop")])
    assert account_for(run).total == pytest.approx(475 + 115)


@pytest.mark.parametrize(("action", "rest"), [("stop", "afterwards"), ("restart", "restarting")])
def test_noticing_ends_with_the_verdict(action, rest):
    run = rescued(attempts=[attempt(0, 0, 0, 400, 500)], incidents=[stall(action=action)], ended=START + 500)
    assert seconds(run) == {"starting": 10, "training": 400, "noticing": 60, rest: 30}


def test_the_time_until_a_refused_continue_is_no_loss():
    run = rescued(attempts=[attempt(0, 0, 0, 400, 475)], incidents=[stall(action="stop")], ended=START + 9000)
    assert account_for(run).lost == pytest.approx(65)


def test_the_work_that_follows_the_training_is_not_noticing():
    crash = stall(kind="crash", quiet_seconds=0, action="stop", after_training=True)
    assert account_for(rescued(attempts=[attempt(0, 0, 0, 400, 470)], incidents=[crash], ended=START + 470)).lost == 0


@pytest.mark.parametrize(
    ("before", "after", "saved_at", "has_loaded", "replayed"),
    [
        ([], [], 310, True, 100),
        ([], [], None, False, 400),
        ([(110, 100), (310, 300)], [(590, 400), (1190, 1000)], 310, True, 100),
        ([(11, 1), (410, 400)], [(491, 1), (1190, 700)], 310, True, 100),
        ([(11, 1), (410, 400)], [(491, 1), (1191, 701)], 310, False, 400),
        ([(11, 1), (410, 400)], [(490, 200), (1190, 900)], 310, False, 200),
        ([(11, 1), (410, 400)], [], 409.9, True, 0),
        ([(11, 1), (310, 9000), (311, 1), (410, 400)], [(491, 401), (1190, 1100)], 475, True, 0),
    ],
    ids=["no log", "no save", "sparse log", "counts anew", "begins again", "an older save", "all saved", "later stage"],
)
def test_replaying_is_the_training_that_was_done_twice(before, after, saved_at, has_loaded, replayed):
    first, second = (
        replace(each, timeline=[(START + time, at) for time, at in points], last_step_at=each.last_progress_at)
        for each, points in ((attempt(0, 0, 0, 400, 475), before), (attempt(1, 480, 300, 1000), after))
    )
    first.step, second.resumed_step = 400, 400 if replayed == 0 else None
    second.resumed_saved_at, second.has_loaded = saved_at and START + saved_at, has_loaded
    assert account_for(rescued(attempts=[first, second])).seconds["replaying"] == pytest.approx(replayed, abs=0.01)


def test_the_wait_before_a_crash_is_noticing():
    assert seconds(rescued(incidents=[stall(kind="crash", quiet_seconds=0)]))["noticing"] == 60


def test_the_start_up_before_a_crash_is_not_noticing():
    crash = stall(kind="crash", quiet_seconds=0, time=START + 40, action="stop")
    run = rescued(attempts=[Attempt(0, START)], incidents=[crash], ended=START + 40)
    assert seconds(run) == {"starting": 40}


def test_a_final_save_and_a_warning_are_no_loss():
    run = rescued(attempts=[attempt(0, 0, 0, 400, 500)], ended=START + 500, incidents=[stall(kind="warning")])
    assert seconds(run) == {"training": 490, "starting": 10}


def test_an_observed_stall_that_the_job_got_over_is_no_loss():
    run = rescued(attempts=[attempt(0, 0, 0, 1180, 1190)], incidents=[stall(action="notify")])
    assert account_for(run).lost == 0


def test_goodput_is_unknown_when_no_step_was_read():
    run = rescued(attempts=[Attempt(0, START)], incidents=[])
    assert account_for(run).goodput is None and draw(run, account_for(run)) is None


def test_a_killed_run_ends_when_it_was_last_seen():
    run = rescued(outcome="interrupted", ended=None, live=Live(updated=START + 1200))
    assert account_for(run).total == 1200


times = st.floats(START, START + 1e7)
attempts = st.builds(
    Attempt,
    number=st.integers(0, 3),
    started=times,
    first_step_at=st.none() | times,
    last_progress_at=st.none() | times,
    ended=st.none() | times,
    timeline=st.lists(st.tuples(times, st.integers(0, 10**9)), max_size=4),
)
incidents = st.builds(stall, attempt=st.integers(0, 3), time=times, quiet_seconds=st.floats(0, 1e6))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(attempts, max_size=4), st.lists(incidents, max_size=3), st.none() | times)
def test_every_second_counts_once_and_stays_on_the_chart_whatever_the_clock_did(attempts, incidents, ended):
    run = rescued(attempts=attempts, incidents=incidents, ended=ended)
    account = account_for(run)
    if attempts:
        end = max(last_seen(run), *(attempt.started for attempt in attempts))
        assert account.total == pytest.approx(end - attempts[0].started, abs=1e-3)
    assert min(account.seconds.values()) >= 0
    if chart := draw(run, account):
        points = [float(number) for line in chart.lines() for number in line.replace(",", " ").split()]
        assert all(0 <= number <= 100 for number in points)
        assert len(chart.times) <= 6 and 2 <= len(chart.steps) <= 8
