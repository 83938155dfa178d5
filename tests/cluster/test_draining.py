"""When workers that were asked to terminate begin to drain."""

from sangam.cluster.draining import PendingDrains


def test_a_worker_drains_while_another_stays():
    drains = PendingDrains()
    drains.add(0, 100, [5])
    assert drains.due(100, {0, 1}, [5]) == []  # the other's notice may be on its way
    assert drains.due(101, {0, 1}, [5]) == [0]
    assert drains.due(102, {1}, [5]) == []


def test_the_last_workers_finish_older_requests_but_are_not_held_by_newer_ones():
    drains = PendingDrains()
    for worker in (0, 1):
        drains.add(worker, 100, [5, 6])
    assert drains.due(101, {0, 1}, [6, 7]) == []
    assert drains.due(102, {0, 1}, [7]) == [0, 1]


def test_a_newcomer_relieves_the_last_worker():
    drains = PendingDrains()
    drains.add(0, 100, [5])
    assert drains.due(101, {0}, [5]) == []
    assert drains.due(102, {0, 1}, [5]) == [0]
