import numpy as np
import pytest

from moonlet.engine.data_parallel.balance import EngineLoad, choose_engine, routing_keys
from moonlet.inputs.prompt import MediaItem, Prompt, Span

KEYS = routing_keys(Prompt(range(64 * 16)), "")


def load(replies=0, keys=(), pages=100):
    (made := EngineLoad(pages)).add(range(replies), keys)
    return made


def test_a_key_stands_for_a_full_page_and_all_before_it():
    def common(prompt, salt=""):
        return load(keys=routing_keys(pictured(0), "")).num_cached_pages(routing_keys(prompt, salt))

    def pictured(shade, tokens=range(70)):
        return Prompt(tokens, [Span(35, 50, MediaItem.of("image", np.full(4, shade), 1))])

    assert (common(pictured(0)), common(pictured(1)), common(pictured(0), "salt")) == (4, 2, 0)
    assert common(pictured(0, [*range(20), 7, *range(21, 70)])) == 1


@pytest.mark.parametrize(
    ("held", "replies", "others", "stays"),
    [
        (64, 7, 0, True),
        (64, 9, 0, False),
        (64, 157, 100, True),
        (64, 159, 100, False),
        (1, 3, 3, True),
        (1, 4, 3, False),
    ],
)
def test_a_prefix_is_followed_unless_its_engine_is_much_busier(held, replies, others, stays):
    assert choose_engine({0: load(others), 1: load(replies, KEYS[:held])}, KEYS) == stays


def test_a_new_conversation_goes_to_the_emptier_cache():
    assert choose_engine({0: load(keys=[1, 2]), 1: load(keys=[3])}, KEYS) == 1


def test_the_oldest_prompt_is_forgotten_from_its_end():
    engine = load(keys=KEYS, pages=70)
    engine.add(range(0), range(10))
    assert (engine.num_cached_pages(KEYS), engine.num_cached_pages(range(10))) == (60, 10)
