"""Trains a LoRA adapter with TRL's asynchronous GRPO, on a CPU, with moonlet as the sampler.

    VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 moonlet serve HuggingFaceTB/SmolLM2-135M-Instruct \
        --dtype float32 --enable-lora --logprobs-mode processed_logprobs
    pip install trl peft aiohttp
    python examples/grpo.py

The model learns to answer in capital letters. At the end, the script compares the server's log-probabilities with the
trainer's.

TRL 1.21 takes a GPU for granted in two places: it asks CUDA for the device's name, and it attends with FlashAttention.
The script answers the first itself, and registers a plain attention for the second. On a GPU neither is needed.
"""

import argparse
import statistics
import tempfile
from itertools import pairwise
from unittest import mock

import requests
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AttentionInterface
from trl import AsyncGRPOConfig, AsyncGRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["the moon", "rain", "cats", "bread", "trains", "music", "the sea", "winter"]
PROMPTS = [f"A slogan about {topic}:\n" for topic in TOPICS]
REPLY_TOKENS = 6
GROUP_SIZE = 16


def capitals(completions, **columns):
    """The reward is the share of a reply's characters that are capital letters."""
    texts = [completion[0]["content"] for completion in completions]
    return [sum(map(str.isupper, text)) / max(1, len(text)) for text in texts]


def tree_attention(module, query, key, value, mask, *, tree_kv_index, tree_cu_chains_q, tree_cu_chains_k, **options):
    """TRL packs a group's replies into a tree, and attends over it with FlashAttention, which has no build for a CPU.

    This is the same sum in plain torch. A chain's queries are the last of the keys on its path from the root.
    """
    visible = torch.zeros(query.shape[2], key.shape[2], dtype=torch.bool)
    chains = zip(pairwise(tree_cu_chains_q.tolist()), pairwise(tree_cu_chains_k.tolist()), strict=True)
    for (first_query, last_query), (first_key, last_key) in chains:
        path = tree_kv_index[first_key:last_key]
        causal = torch.ones(last_query - first_query, len(path), dtype=torch.bool)
        visible[first_query:last_query, path] = causal.tril(len(path) - len(causal))
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, visible, scale=options.get("scaling"), enable_gqa=True
    )
    return output.transpose(1, 2), None


def largest_difference(trainer, url, folder):
    """Samples from the trained adapter, and returns how far the server's log-probabilities are from the trainer's."""
    model = trainer.model.eval()
    model.save_pretrained(folder)
    model.set_attn_implementation("sdpa")
    adapter = {"lora_name": "trained", "lora_path": folder, "load_inplace": True}
    requests.post(f"{url}/v1/load_lora_adapter", json=adapter, timeout=60).raise_for_status()

    prompt = trainer.processing_class.apply_chat_template(messages(PROMPTS[0]), add_generation_prompt=True)["input_ids"]
    sampling = {"n": 4, "max_tokens": REPLY_TOKENS, "temperature": 1, "logprobs": 0}
    body = {"model": "trained", "token_ids": prompt, "sampling_params": sampling}
    differences = []
    for choice in requests.post(f"{url}/inference/v1/generate", json=body, timeout=600).json()["choices"]:
        tokens = choice["token_ids"]
        print(repr(trainer.processing_class.decode(tokens)))
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        own = logits.log_softmax(1)[range(len(tokens)), tokens]
        served = torch.tensor([position["logprob"] for position in choice["logprobs"]["content"]])
        differences.append(float((own - served).abs().max()))
    return max(differences)


def messages(prompt):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:  # The server reads each step's adapter from here.
        config = AsyncGRPOConfig(
            output_dir=folder,
            vllm_server_base_url=arguments.url,
            max_steps=arguments.steps,
            learning_rate=5e-4,
            num_generations=GROUP_SIZE,
            max_completion_length=REPLY_TOKENS,
            token_budget=128,
            max_concurrent_rollouts=GROUP_SIZE,
            max_staleness=1,
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            save_strategy="no",
            report_to="none",
        )
        dataset = Dataset.from_list([{"prompt": messages(prompt)} for prompt in PROMPTS * arguments.steps])
        lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        with mock.patch("torch.cuda.get_device_name", return_value="CPU"):
            trainer = AsyncGRPOTrainer(MODEL, capitals, config, dataset, peft_config=lora)
        AttentionInterface.register(trainer.model.config._attn_implementation, tree_attention)
        trainer.train()

        rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
        quarter = max(1, len(rewards) // 4)
        first = statistics.mean(rewards[:quarter])
        last = statistics.mean(rewards[-quarter:])
        print(f"Reward: {first:.2f} at first, {last:.2f} at last.")
        difference = largest_difference(trainer, arguments.url, f"{folder}/trained")
        print(f"The log-probabilities differ by at most {difference:.1e}.")


if __name__ == "__main__":
    main()
