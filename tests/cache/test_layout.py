import pytest

from fixtures.pretend_engine import PretendEngine, PretendWorkers
from fixtures.scheduling import PAGE_SIZE, scheduler_of, sequence_of
from moonlet.cache.hashing import TokenPageKeys
from moonlet.cache.layout import CacheLayout, CacheNeeds
from moonlet.cache.spec import PagedSpec
from moonlet.scheduler.output import ModelOutput
from moonlet.scheduler.scheduler import Limits, Scheduler
from moonlet.scheduler.sequence import Sequence

FULL = PagedSpec(4, 256, 256)
WINDOWED = PagedSpec(4, 256, 256, window=1024)
LAYER_PAGE_BYTES = 16 * 4 * 512 * 2


def gemma(num_layers):
    return CacheNeeds(tuple(FULL if layer % 6 == 5 else WINDOWED for layer in range(num_layers)))


@pytest.mark.parametrize("num_layers", [26, 34, 48, 62])  # These are Gemma 3's sizes.
def test_five_sixths_of_windows_hold_under_a_quarter_of_the_cache_at_32k_tokens(num_layers):
    needs = gemma(num_layers)
    layout = CacheLayout.of([needs], 16)
    scheduler = Scheduler(Limits(20_000, 16, sequences=1, tokens=1024, encoder_cost=0, layout=layout))
    tokens = list(range(32_768))
    sequence = Sequence(0, len(tokens), TokenPageKeys(tokens, 16), tokens, max_length=len(tokens) + 40)
    scheduler.add(sequence)
    most_pages = 0
    while not sequence.finished:
        scheduled = scheduler.schedule()
        most_pages = max(most_pages, sequence.allocation.num_pages)
        scheduler.update(scheduled, ModelOutput({0: [9]} if scheduled.chunks[0].num_logits else {}))
    assert most_pages * layout.page_bytes(needs, 16) < 2048 * num_layers * LAYER_PAGE_BYTES / 4


def test_no_two_layers_of_a_table_share_tensors_and_only_equal_shapes_do():
    layers = [*gemma(14).layers, PagedSpec(2, 64, 64, window=1024), PagedSpec(4, 256, 256, window=8)]
    layout = CacheLayout.of([CacheNeeds(tuple(layers))], 16)
    places = layout.place(layers)
    assert len(set(places)) == len(layers)
    for layer, place in zip(layers, places, strict=True):
        assert layout.windows[place.table] == layer.window and place.tensor[0].heads == layer.heads


def test_a_draft_model_gives_a_decoder_of_windows_alone_a_full_table():
    assert CacheLayout.of([CacheNeeds((WINDOWED,) * 4)], 16).windows == (1024,)
    assert CacheLayout.of([CacheNeeds((WINDOWED,) * 4, other_token_bytes=8)], 16).windows[0] is None


def test_a_stage_without_attention_has_pages_for_its_states_all_the_same():
    stages = [CacheNeeds(state_bytes=10 * LAYER_PAGE_BYTES), CacheNeeds((FULL, FULL), state_bytes=LAYER_PAGE_BYTES)]
    layout = CacheLayout.of(stages, 16)
    assert layout.state_pages == 5
    assert [layout.page_bytes(needs, 16) for needs in stages] == [2 * LAYER_PAGE_BYTES] * 2


def test_of_the_pages_that_left_a_window_those_of_a_branch_point_are_evicted_last(monkeypatch):
    for module in "cache.manager", "scheduler.scheduler":
        monkeypatch.setattr(f"moonlet.{module}.WINDOW_HEADROOM", PAGE_SIZE)
    layout = CacheLayout(windows=(None, 8, 8))
    workers = PretendWorkers(layout)
    engine = PretendEngine(scheduler_of(pages=45, tokens=4, layout=layout), workers, overlaps=False)
    text = list(range(100))  # All its pages would be 75.
    engine.run(sequence_of(0, text, max_length=101, branch_points=[42]))
    positions = [engine.scheduler.cache.match(sequence_of(0, text).page_keys, stop).position for stop in (100, 70)]
    assert positions == [100, 40]


def test_a_long_chunk_leaves_pages_for_those_that_decode_while_it_is_under_way(monkeypatch):
    for module in "cache.manager", "scheduler.scheduler":
        monkeypatch.setattr(f"moonlet.{module}.WINDOW_HEADROOM", PAGE_SIZE)
    layout = CacheLayout(windows=(8,))
    engine = PretendEngine(scheduler_of(pages=30, tokens=200, layout=layout), PretendWorkers(layout), overlaps=True)
    for length in range(1, 5):  # At each step, one of these starts a page.
        engine.add(sequence_of(length, [length] * length, max_length=40))
    engine.step()
    engine.run(sequence_of(9, range(100, 400), max_length=301))
    assert not engine.scheduler.preemptions
