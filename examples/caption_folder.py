"""Captions a folder of pictures with Ray Data, into a folder of JSON lines.

    python examples/caption_folder.py photos/ captions/ --workers 2 --device cpu

It runs on the cluster that RAY_ADDRESS names, or else on one of its own on this machine.
"""

import argparse
from pathlib import Path

import ray

import moonlet.ray
from moonlet import SamplingParams

EXTENSIONS = ["jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "heic"]


def question(row):
    content = [{"type": "image", "image": row["bytes"]}, {"type": "text", "text": "Describe this in one sentence."}]
    return [{"role": "user", "content": content}]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("captions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--threads", type=int, help="cores of each worker, on a CPU")
    parser.add_argument("--batch-size", type=int, default=64)
    args = parser.parse_args()

    # The files stay encoded until a worker reads them: they are smaller so, and a damaged one fails alone.
    files = ray.data.read_binary_files(str(args.pictures.resolve()), include_paths=True, file_extensions=EXTENSIONS)
    answered = moonlet.ray.chat(
        files,
        args.model,
        question,
        SamplingParams(temperature=0, max_tokens=60),
        workers=args.workers,
        batch_size=args.batch_size,
        device=args.device,
        threads=args.threads,
    )
    answered.select_columns(["path", "generated_text", "error"]).write_json(str(args.captions.resolve()))


if __name__ == "__main__":
    main()
