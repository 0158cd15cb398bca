"""The vector clocks, against reachability in an explicit graph of everything that was issued."""

import random

import pytest

from foothill.device import streams


@pytest.mark.parametrize("seed", range(20))
def test_clocks_agree_with_reachability(seed):
    rng = random.Random(seed)
    lanes = [streams.StreamState(device=0, id=number) for number in range(4)]
    events = [streams.EventState() for _ in range(3)]
    over = {holder: set() for holder in (*lanes, *events, "host")}  # the indices of the work that each comes after
    work = []
    for _ in range(80):
        lane, event = rng.choice(lanes), rng.choice(events)
        action = rng.choices(["work", "record", "wait", "sync event", "sync stream"], [6, 4, 4, 1, 1])[0]
        if action == "work":
            over[lane].add(len(work))
            work.append(streams.stamp(lane))
        elif action == "record":
            streams.record(event, lane)
            over[event] = set(over[lane])
        elif action == "wait":
            streams.wait(event, lane)
            over[lane] |= over[event]
        elif action == "sync event":
            rng.choice([streams.synchronize_event, streams.query_event])(event)
            over["host"] |= over[event]
        else:
            rng.choice([streams.synchronize_stream, streams.query_stream])(lane)
            over["host"] |= over[lane]
        for index, stamp in enumerate(work):
            assert streams.host_has_seen(stamp) == (index in over["host"])
            assert streams.ordered_before(stamp, lane) == (index in over[lane] | over["host"])


def test_streams_come_from_a_bounded_pool():
    ids = {priority: {streams.next_stream_id(0, priority) for _ in range(100)} for priority in (0, -1)}
    assert [len(pool) for pool in ids.values()] == [32, 32]
    assert streams.DEFAULT_STREAM not in ids[0] | ids[-1]
    assert all(streams.priority_of(stream) == priority for priority, pool in ids.items() for stream in pool)
