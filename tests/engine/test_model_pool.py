import asyncio
import random
from collections import Counter

import pytest

from moonlet.common.errors import EngineError, LoadError
from moonlet.engine.model_pool import ModelPool, NoRoomForModel, PooledModel, SessionClaim


class Model(PooledModel):
    """It takes its memory as soon as it starts loading, and gives it back only when unloading has ended."""

    fault = None
    error = None

    def __init__(self, name, size, in_memory):
        super().__init__(name)
        self.footprint = Counter(ram=size)
        self.in_memory = in_memory
        self.loads = 0

    async def load(self):
        self.in_memory[self.name] = self.footprint["ram"]
        await asyncio.sleep(0)
        if self.error:
            del self.in_memory[self.name]
            raise self.error
        self.loads += 1

    async def unload(self):
        await asyncio.sleep(0)
        self.fault = None
        del self.in_memory[self.name]


def run(scenario, capacity=2, sizes=(1, 1, 1)):
    in_memory = {}
    models = [Model(name, size, in_memory) for name, size in zip("abcdef", sizes, strict=False)]
    asyncio.run(asyncio.wait_for(scenario(ModelPool(Counter(ram=capacity)), in_memory, *models), 20))


async def use(pool, model):
    pool.release(await pool.lease(model))


async def started(work):
    """Returns the task once nothing more can happen."""
    task = asyncio.create_task(work)
    for _ in range(20):
        await asyncio.sleep(0)
    return task


def test_the_least_recently_used_idle_model_makes_room():
    async def scenario(pool, in_memory, a, b, c):
        for model in a, b, a, c:
            await use(pool, model)
        assert set(in_memory) == {"a", "c"}
        await pool.lease(a)
        await use(pool, c)
        await use(pool, b)  # a is now the oldest, but it is busy
        assert set(in_memory) == {"a", "b"}

    run(scenario)


def test_no_more_models_are_unloaded_than_need_be():
    async def scenario(pool, in_memory, small, large, newcomer):
        for model in small, large, newcomer:
            await use(pool, model)
        assert set(in_memory) == {"a", "c"}

    run(scenario, capacity=4, sizes=(1, 3, 3))


def test_a_busy_model_is_drained_and_never_cut_off():
    async def scenario(pool, in_memory, a, b, c):
        on_a = await pool.lease(a)
        await pool.lease(b)
        for_c = await started(pool.lease(c))
        later_on_a = await started(pool.lease(a))
        assert not for_c.done() and not later_on_a.done() and set(in_memory) == {"a", "b"}
        await use(pool, b)  # the model that is not needed for the room goes on serving
        pool.release(on_a)
        pool.release(await for_c)
        await later_on_a

    run(scenario)


def test_a_request_that_leaves_stops_the_draining():
    async def scenario(pool, in_memory, a, b, c):
        await pool.lease(a)
        for_b = await started(pool.lease(b))
        later_on_a = await started(pool.lease(a))
        for_b.cancel()
        await later_on_a
        assert b.waiting == 0 and b.loads == 0

    run(scenario, capacity=1)


def test_a_session_does_not_block_its_own_model():
    async def scenario(pool, in_memory, a, b, c):
        session = await pool.lease(a, SessionClaim())
        for_b = await started(pool.lease(b))
        await use(pool, a)
        pool.release(session)
        await for_b

    run(scenario, capacity=1)


def test_sessions_are_ended_only_if_all_of_a_model_are_idle_and_no_other_model_can_go():
    async def scenario(pool, in_memory, a, b, c):
        idle = SessionClaim(is_idle=lambda: True)
        talking = SessionClaim()
        leases = [await pool.lease(a, idle), await pool.lease(a, talking)]
        await pool.lease(b, SessionClaim())
        for_c = await started(pool.lease(c))
        assert not idle.revoked.is_set()

        talking.is_idle = lambda: True
        pool.advance()
        assert idle.revoked.is_set() and talking.revoked.is_set() and a.state == "loaded"
        for lease in leases:
            pool.release(lease)
        await for_c
        assert set(in_memory) == {"b", "c"}

    async def with_another_choice(pool, in_memory, a, b, c):
        idle = SessionClaim(is_idle=lambda: True)
        await pool.lease(a, idle)
        await use(pool, b)
        await use(pool, c)
        assert set(in_memory) == {"a", "c"} and not idle.revoked.is_set()

    run(scenario)
    run(with_another_choice)


def test_a_changed_model_is_never_unloaded():
    async def scenario(pool, in_memory, a, b, c):
        await use(pool, a)
        a.residency.pinned = True
        a.residency.keep_alive = 0
        with pytest.raises(NoRoomForModel, match="unloading a would lose"):
            await pool.lease(b)
        assert set(in_memory) == {"a"}

    run(scenario, capacity=1)


def test_a_failed_load_fails_only_its_own_requests_and_is_tried_again():
    async def scenario(pool, in_memory, a, b, c):
        a.error = LoadError("damaged")
        results = await asyncio.gather(use(pool, a), use(pool, a), use(pool, b), return_exceptions=True)
        assert results == [a.error, a.error, None]
        a.error = None
        await use(pool, a)

    run(scenario, capacity=1)


def test_a_crashed_model_is_loaded_again_though_a_session_still_holds_it():
    async def scenario(pool, in_memory, a, b, c):
        session = await pool.lease(a, SessionClaim())
        a.fault = EngineError("died")
        lease = await pool.lease(a)
        pool.release(session)
        assert a.loads == 2 and a.leases == {lease}

    run(scenario)


@pytest.mark.parametrize("seed", range(5))
def test_random_traffic_is_all_served_within_the_capacity(seed):
    choices = random.Random(seed)

    async def scenario(pool, in_memory, *models):
        async def request(model):
            lease = await pool.lease(model)
            try:
                for _ in range(choices.randrange(1, 8)):
                    assert model.state == "loaded" and sum(in_memory.values()) <= 6
                    await asyncio.sleep(0)
            finally:
                pool.release(lease)

        async def client():
            for _ in range(32):
                task = asyncio.create_task(request(choices.choice(models)))
                if choices.random() < 0.1:
                    for _ in range(choices.randrange(6)):
                        await asyncio.sleep(0)
                    task.cancel()
                await asyncio.wait([task])
                assert task.cancelled() or not task.exception()

        await asyncio.gather(*(client() for _ in range(16)))
        assert not any(model.leases or model.waiting for model in models)

    run(scenario, capacity=6, sizes=(1, 1, 2, 3, 6))
