import asyncio

import pytest

from gpuledger import caller_limits
from gpuledger.caller_limits import Crowded, Shares, Turns


def test_each_greedy_caller_leaves_room_for_the_next():
    slots = Shares(8)
    for caller in "abcde":
        while slots.has_room(caller):
            slots.take(caller)
    assert [slots.held(caller) for caller in "abcde"] == [4, 2, 1, 1, 0]


def test_a_newcomer_does_not_wait_behind_anothers_backlog():
    turns, served = Turns(1), []

    async def request(caller):
        async with turns.turn(caller):
            served.append(caller)
            await asyncio.sleep(0)

    async def crowd():
        await asyncio.gather(*map(request, "aaaaab"))

    asyncio.run(crowd())
    assert "".join(served) == "aabaaa"


def test_waiting_is_bounded_in_number_and_time_and_loses_no_share(monkeypatch):
    monkeypatch.setattr(caller_limits, "MAX_WAITING", 2)
    monkeypatch.setattr(caller_limits, "WAIT_SECONDS", 0.01)

    async def crowd():
        turns = Turns(2)
        async with turns.turn("a"):
            waiting = [asyncio.create_task(turns.acquire("a")) for _ in range(3)]
            await asyncio.sleep(0)
            assert [each.done() for each in waiting] == [False, False, True]
            for each in waiting:
                with pytest.raises(Crowded):
                    await each
        await turns.acquire("a", 2)
        return turns.held("a")

    assert asyncio.run(crowd()) == 2


@pytest.mark.parametrize("was_granted", [False, True])
def test_a_wait_that_is_cancelled_loses_no_share(was_granted):
    async def cancel_a_wait():
        turns = Turns(1)
        await turns.acquire("a")
        waiting = asyncio.create_task(turns.acquire("b"))
        await asyncio.sleep(0)
        if was_granted:
            turns.give_back("a")
        waiting.cancel()
        await asyncio.wait([waiting])
        if not was_granted:
            turns.give_back("a")
        return turns.has_room("c")

    assert asyncio.run(cancel_a_wait())
