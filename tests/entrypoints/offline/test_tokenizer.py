import pytest
import transformers

from fixtures.samples import user
from moonlet import LLM, RequestError

TEXT = "<|turn|>The assignment, naïve 🙂<|end|>"
TALK = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]


@pytest.fixture(scope="module")
def tokenizers(llama):
    with LLM(llama) as llm:
        return llm.get_tokenizer(), transformers.PreTrainedTokenizerFast.from_pretrained(llama)


@pytest.mark.parametrize(
    "use",
    [
        lambda t: (t.encode(TEXT), t.encode(TEXT, add_special_tokens=False)),
        lambda t: (t(TEXT).input_ids, t([TEXT, "a"])["attention_mask"]),
        lambda t: (t.decode(t.encode(TEXT)), t.decode(70), t.batch_decode([t.encode(TEXT)], skip_special_tokens=True)),
        lambda t: (t.convert_ids_to_tokens(t.encode(TEXT)), t.convert_tokens_to_ids(["<|end|>", "Ġthe"])),
        lambda t: (t.get_vocab(), len(t), t.eos_token, t.eos_token_id, t.pad_token_id),
        lambda t: t.apply_chat_template(TALK, tokenize=False),
        lambda t: t.apply_chat_template([TALK[:1], TALK], add_generation_prompt=True, return_dict=False),
        lambda t: t.apply_chat_template(TALK, tokenize=False, continue_final_message=True),
        lambda t: t.apply_chat_template(TALK, chat_template="{{ mood }}", tokenize=False, mood="glad"),
    ],
)
def test_it_agrees_with_transformers(tokenizers, use):
    ours, theirs = tokenizers
    assert use(ours) == use(theirs)


def test_a_media_part_needs_no_source(llm):
    text = llm.get_tokenizer().apply_chat_template(user({"type": "image"}, "What?"), tokenize=False)
    assert text == "<|turn|>user\n<image>What?<|end|>"


def test_options_that_it_lacks_are_refused(tokenizers):
    ours, _ = tokenizers
    with pytest.raises(RequestError, match="truncation"):
        ours.apply_chat_template(TALK, truncation=True, max_length=3)
    with pytest.raises(RequestError, match="clean_up_tokenization_spaces"):
        ours.decode([70], clean_up_tokenization_spaces=True)
