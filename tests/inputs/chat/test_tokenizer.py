"""Tokenizers that are not byte-level, against the `tokenizers` library."""

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from fixtures.families import sentencepiece_tokenizer
from moonlet.common.sampling import StructuredOutputsParams
from moonlet.inputs.chat.markers import Markers
from moonlet.inputs.chat.parser import Parser
from moonlet.inputs.chat.structured.compiler import GrammarCompiler
from moonlet.inputs.chat.tokenizer import JsonTokenizer

TEXT = "the  target\n\tGrüße aus 東京 🚄 "


def both(library):
    return JsonTokenizer.from_json(library.to_str()), library


@pytest.fixture(scope="module", params=["first", "always", "never"])
def pair(request):
    library = sentencepiece_tokenizer(request.param)
    library.add_special_tokens(["<s>", "</s>", AddedToken("<|user|>", lstrip=True, rstrip=True)])
    library.add_tokens([AddedToken("<b>", normalized=False)])
    return both(library)


@pytest.mark.parametrize("prompt", [TEXT, " a", f"<s>{TEXT}</s>is<s> an", "a \n<|user|>\n the <b>list"])
def test_a_prompt_has_the_librarys_tokens(pair, prompt):
    ours, library = pair
    tokens = library.encode(prompt).ids
    assert ours.encode(prompt) == tokens
    assert ours.decode(tokens) == library.decode(tokens, skip_special_tokens=False)


def test_a_stream_waits_for_all_bytes_of_a_character(pair):
    ours, library = pair
    for starts_turn in True, False:
        parser = Parser(Markers(), ours, starts_turn=starts_turn)
        pieces = [piece.text for token in library.encode(TEXT).ids for piece in parser.feed(token)]
        keeps_space = ours.adds_prefix_space and not starts_turn
        assert "".join(pieces) == (" " + TEXT if keeps_space else TEXT)
        assert "🚄" in pieces


@pytest.mark.parametrize("text", [TEXT, "a▁b", "<0x41>", "</s>", ""])
def test_verbatim_tokens_spell_exactly_the_text(pair, text):
    ours, _ = pair
    tokens = ours.encode_verbatim(text)
    assert b"".join(map(ours.bytes_of, tokens)) == text.encode()
    assert not set(tokens) & set(ours.control.values())


def test_a_grammar_forces_text_that_needs_byte_tokens(pair):
    ours, library = pair
    end = ours.control["</s>"]
    grammars = GrammarCompiler(ours, library.get_vocab_size() + 5, [end], 2**20)
    matcher = grammars.answer(StructuredOutputsParams(choice=["the 東京 list"], param="format")).new_matcher()
    tokens = []
    while not matcher.is_accepting():
        bits = int.from_bytes(matcher.compute_bitmask(), "little")
        tokens.append(bits.bit_length() - 1)
        assert matcher.consume_token(tokens[-1])
    assert b"".join(map(ours.bytes_of, tokens)).decode() == "the 東京 list"


def test_html_tags_are_words(pair):
    assert "<b>" not in pair[0].control


def test_a_unigram_model_finds_no_control_token_in_text():
    pieces = [("<unk>", 0.0), ("<s>", 0.0), *((piece, -3.0) for piece in ["▁", "<", "s", ">", "a", "▁a"])]
    library = tokenizers.Tokenizer(models.Unigram(pieces, 0))
    library.pre_tokenizer = pre_tokenizers.Metaspace()
    library.decoder = decoders.Metaspace()
    library.add_special_tokens(["<unk>", "<s>"])
    ours, _ = both(library)
    escaped = "a \ud83cs>"  # as `Escaper` hides "<s>"
    assert ours.decode(ours.encode(escaped)) == "a <s>"
    assert ours.control["<s>"] not in ours.encode(escaped)
    assert ours.encode("a é") == library.encode("a é").ids


def test_word_pieces():
    library = tokenizers.Tokenizer(
        models.WordPiece({"[UNK]": 0, "a": 1, "moon": 2, "##let": 3, ".": 4}, unk_token="[UNK]")
    )
    library.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    library.decoder = decoders.WordPiece()
    ours, _ = both(library)
    assert ours.encode("a moonlet.") == [1, 2, 3, 4]
    assert ours.decode([1, 2, 3, 4]) == "a moonlet."
