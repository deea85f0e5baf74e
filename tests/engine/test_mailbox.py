import asyncio
import contextvars
import threading
import time
from functools import partial

import pytest

from moonlet.common.errors import EngineError
from moonlet.engine.mailbox import Mailbox

NEVER = 1e6  # an interval that outlasts the test


async def collecting(mailbox):
    task = asyncio.create_task(mailbox.collect())
    await turns()
    return task


async def turns():
    for _ in range(10):
        await asyncio.sleep(0)


def test_quick_outputs_wait_but_not_the_first_two_or_the_last():
    async def main():
        mailbox, last = Mailbox(NEVER), EngineError("over")
        for output in (0, ["a"]), (0, ["b"]):
            task = await collecting(mailbox)
            mailbox.put(output)
            await turns()
            assert task.result() == [output]
        task = await collecting(mailbox)
        mailbox.put((0, ["c"]))
        await turns()
        assert not task.done()
        mailbox.put(last)
        await turns()
        assert task.result() == [(0, ["c"]), last]

    asyncio.run(main())


def test_a_waiting_output_is_collected_though_no_other_follows():
    async def main():
        mailbox = Mailbox(0.05)
        for n in range(5):
            mailbox.put((0, [n]))
            assert await asyncio.wait_for(mailbox.collect(), 30) == [(0, [n])]

    asyncio.run(main())


def test_without_an_interval_nothing_waits():
    async def main():
        mailbox = Mailbox(0)
        for n in range(5):
            task = await collecting(mailbox)
            mailbox.put((0, [n]))
            await turns()
            assert task.result() == [(0, [n])]

    asyncio.run(main())


def test_all_outputs_of_another_thread_arrive_in_order():
    async def main():
        mailbox, got, sent = Mailbox(1e-4), [], [(0, [n]) for n in range(20_000)]
        threading.Thread(target=lambda: list(map(mailbox.put, sent))).start()
        while len(got) < len(sent):
            got += await asyncio.wait_for(mailbox.collect(), 30)
        assert got == sent

    asyncio.run(main())


def test_a_shortcut_gets_steps_while_the_task_waits_but_no_ending_and_nothing_out_of_turn():
    async def main():
        taken = []

        def shortcut(steps):
            if steps[0][1] == ["refused"]:
                return False
            taken.extend(steps)
            return True

        mailbox = Mailbox(0, shortcut)
        task = await collecting(mailbox)
        for text in "a", "refused":
            mailbox.put((0, [text]))
            await turns()
        assert task.result() == [(0, ["refused"])]

        mailbox.put((0, ["b"]))  # The task is still busy with the step before.
        await turns()
        assert await mailbox.collect() == [(0, ["b"])]

        task = await collecting(mailbox)
        ending = [(0, ["c"]), EngineError("over")]
        for output in ending:
            mailbox.put(output)
        assert await task == ending and taken == [(0, ["a"])]

    asyncio.run(main())


def test_a_shortcut_runs_in_the_context_of_its_task_and_raises_there():
    async def main():
        name = contextvars.ContextVar("name")
        name.set("own")
        mailbox = Mailbox(0, lambda steps: {}[name.get()])
        task = await collecting(mailbox)
        contextvars.Context().run(mailbox.put, (0, ["a"]))
        with pytest.raises(KeyError, match="own"):
            await task

    asyncio.run(main())


def test_mailboxes_that_share_wake_ups_and_take_shortcuts_lose_nothing():
    async def drain(mailbox, got):
        while not got or isinstance(got[-1], tuple):
            got.extend(await mailbox.collect())

    def take_most(got, steps):
        if steps[0][1][0] % 7 == 0:
            return False
        got += steps
        return True

    async def main():
        sent = [*((0, [n]) for n in range(3000)), EngineError("over")]
        received = [[] for _ in range(4)]
        mailboxes = [Mailbox(0, partial(take_most, got)) for got in received]

        def send(own):
            for output in sent:
                for mailbox in own:
                    mailbox.put(output)
                time.sleep(0)

        for own in mailboxes[:2], mailboxes[2:]:
            threading.Thread(target=send, args=(own,)).start()
        await asyncio.wait_for(asyncio.gather(*map(drain, mailboxes, received)), 30)
        assert received == [sent] * 4

    asyncio.run(main())
