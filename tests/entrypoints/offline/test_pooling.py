"""The Python API's pooling methods and run-batch, on real weights and on a core in another process."""

import asyncio
import json
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

from fixtures.pooling import TEXTS, encoder, run_encoder
from fixtures.servers import MOONLET
from moonlet import LLM, AsyncLLM, PoolingParams, RequestError

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def test_minilm_is_within_a_cosine_of_four_nines_by_default():
    model = transformers.AutoModel.from_pretrained(MINILM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    texts = [*TEXTS, TEXTS[0] * 60]
    with LLM(MINILM) as llm:
        outputs = llm.embed(texts, tokenization_kwargs={"truncate_prompt_tokens": -1})
        with pytest.raises(RequestError, match=r"prompts\[604\]: This model's maximum context length is 256"):
            llm.embed(["a"] * 600 + texts)
        sizes = [PoolingParams(dimensions=size) for size in (3, 3, 5)]
        assert [each.outputs.hidden_size for each in llm.embed(["a", [101, 102], "b"], pooling_params=sizes)] == [
            3,
            3,
            5,
        ]
    for text, output in zip(texts, outputs, strict=True):
        with torch.no_grad():
            states = model(**tokenizer(text, truncation=True, max_length=256, return_tensors="pt")).last_hidden_state
        assert torch.tensor(output.outputs.embedding) @ F.normalize(states[0].mean(0), dim=0) > 0.9999


def test_the_example_of_the_manual(capsys):
    page = Path(__file__).parents[3] / "docs" / "pooling.md"
    exec(page.read_text().partition("```python")[2].partition("```")[0], {})
    assert capsys.readouterr().out.startswith("384 The Moon's gravity")


def test_the_async_api(tmp_path):
    model, tokenizer = encoder(tmp_path)

    async def embed(llm):
        return [output async for output in llm.encode(TEXTS[0], PoolingParams(use_activation=False), "mine")]

    with AsyncLLM(tmp_path, dtype="float32") as llm:
        [output] = asyncio.run(embed(llm))
    assert output.request_id == "mine"
    torch.testing.assert_close(
        output.outputs.data, run_encoder(model, tokenizer.encode(TEXTS[0])).mean(0), atol=2e-5, rtol=0
    )


def test_run_batch_with_the_core_in_a_process(tmp_path):
    model, tokenizer = encoder(tmp_path, "BertForSequenceClassification", num_labels=1)
    requests = [
        ("/v1/rerank", {"query": "a", "documents": ["b"]}),
        ("/v1/embeddings", {"input": "a"}),
        ("/pooling", {"input": "a", "encoding_format": "bytes"}),
    ]
    lines = [json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in requests]
    command = [
        MOONLET,
        "run-batch",
        "--model",
        tmp_path,
        "--dtype",
        "float32",
        "--engine-process",
        "-i",
        "-",
        "-o",
        "-",
    ]
    printed = subprocess.run(command, input="\n".join(lines), text=True, stdout=subprocess.PIPE, check=True).stdout
    ranked, wrong_task, binary = map(json.loads, printed.splitlines())
    wanted = run_encoder(model, tokenizer.encode("a", "b")).sigmoid().item()
    assert ranked["response"]["body"]["results"][0]["relevance_score"] == pytest.approx(wanted, abs=2e-5)
    assert "cannot give embeddings" in wrong_task["error"]["message"]
    assert "encoding_format must be float or base64" in binary["error"]["message"]
