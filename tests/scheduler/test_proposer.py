from types import SimpleNamespace

from moonlet.config.speculative import Speculation
from moonlet.scheduler.ngram import NgramProposer
from moonlet.scheduler.output import PROPOSED
from moonlet.scheduler.proposer import BestProposer, DraftModelProposer


def test_the_model_drafts_new_text_and_ngrams_draft_a_long_copy():
    model = DraftModelProposer(3)
    best = BestProposer(model, NgramProposer(Speculation("ngram", 15)))
    new = SimpleNamespace(id=0, tokens=list(range(60)), num_placeholders=0)
    copying = SimpleNamespace(id=1, tokens=[*range(40), *range(20)], num_placeholders=0)
    assert [len(best.probabilities(sequence)) for sequence in (new, copying)] == [3, 15]
    assert best.propose(new, 2) == [PROPOSED] * 2
    assert best.propose(copying, 2) == [20, 21]

    prior = model.probabilities(new)[0]
    best.observe({copying.id: (0, 15)})
    assert model.probabilities(new)[0] == prior
    best.observe({new.id: (0, 3)})
    assert model.probabilities(new)[0] < prior
