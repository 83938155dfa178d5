"""When workers that were asked to terminate begin to drain."""

from sangam.cluster.departures import Departures


def test_a_worker_drains_while_another_stays():
    departures = Departures()
    departures.give_notice(0, 100, [5])
    assert departures.due(100, {0, 1}, [5]) == []  # the other's notice may be on its way
    assert departures.due(101, {0, 1}, [5]) == [0]
    assert departures.due(102, {1}, [5]) == []


def test_the_last_workers_finish_older_requests_but_are_not_held_by_newer_ones():
    departures = Departures()
    for worker in (0, 1):
        departures.give_notice(worker, 100, [5, 6])
    assert departures.due(101, {0, 1}, [6, 7]) == []
    assert departures.due(102, {0, 1}, [7]) == [0, 1]


def test_a_newcomer_relieves_the_last_worker():
    departures = Departures()
    departures.give_notice(0, 100, [5])
    assert departures.due(101, {0}, [5]) == []
    assert departures.due(102, {0, 1}, [5]) == [0]
