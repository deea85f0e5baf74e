import asyncio
import threading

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
