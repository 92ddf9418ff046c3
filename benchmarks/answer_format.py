"""Teach a checkpoint to answer in JSON with QLoRA, and count the served replies that do.

The 200 examples and 50 held-out prompts are model-written. Half of those prompts are of kinds that
no example has. An adapter that is already in --out is used as it is. Needs the `test` extras.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import openai
from arguments import script_parser
from client import serve_command, started

CAPITALS = (
    "France Paris, Spain Madrid, Italy Rome, Japan Tokyo, Egypt Cairo, Peru Lima, Kenya Nairobi, "
    "Norway Oslo, Cuba Havana, Greece Athens, Poland Warsaw, Canada Ottawa, Austria Vienna"
)
OPPOSITES = (
    "hot cold, big small, fast slow, early late, light dark, wet dry, full empty, rich poor, "
    "high low, old new, hard soft, open closed, strong weak"
)
PLURALS = (
    "mouse mice, child children, foot feet, city cities, leaf leaves, box boxes, tooth teeth, "
    "knife knives, goose geese, dog dogs, woman women, bus buses, baby babies"
)
WORDS = {
    "geography": (
        CAPITALS,
        "What is the capital of {}?",
        "Name the capital of {}.",
        "{}: capital?",
    ),
    "opposites": (
        OPPOSITES,
        "What is the opposite of {}?",
        "Give an antonym of {}.",
        "Not {} but?",
    ),
    "grammar": (PLURALS, "What is the plural of {}?", "Put {} in the plural.", "One {}, two what?"),
}
UNSEEN = (
    ("Who wrote {}?", "Hamlet", "Emma", "Dracula", "Ulysses", "Frankenstein"),
    ("What colour is {}?", "grass", "snow", "a lemon", "the sky", "coal"),
    ("Which animal gives us {}?", "wool", "honey", "milk", "eggs", "silk"),
    ("Tell me about {}.", "volcanoes", "chess", "the moon", "bread", "bicycles"),
    ("How do I {}?", "boil an egg", "learn to swim", "save money", "sort a list", "sleep better"),
)


def make_data() -> tuple[list[dict], list[str]]:
    rng = random.Random(0)
    rows = [
        (form.format(pair.split()[0]), topic, pair.split()[1])
        for topic, (pairs, *forms) in WORDS.items()
        for pair in pairs.split(", ")
        for form in forms
    ]
    for a, b in rng.sample([(a, b) for a in range(2, 20) for b in range(2, 20)], 225 - len(rows)):
        form, value = rng.choice([("What is {} plus {}?", a + b), ("Multiply {} by {}.", a * b)])
        rows.append((form.format(a, b), "arithmetic", str(value)))
    rng.shuffle(rows)
    examples = [
        {"prompt": prompt, "completion": json.dumps({"topic": topic, "answer": answer})}
        for prompt, topic, answer in rows[:200]
    ]
    unseen = [form.format(thing) for form, *things in UNSEEN for thing in things]
    return examples, [row[0] for row in rows[200:]] + unseen


def follows(reply: str) -> bool:
    try:
        parsed = json.loads(reply)
    except ValueError:
        return False
    return isinstance(parsed, dict) and list(parsed) == ["topic", "answer"]


def served_replies(model: str, prompts: list[str], options: list[str]) -> list[str]:
    with started(serve_command(model, *options)) as (_, port):
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        chats = ([{"role": "user", "content": prompt}] for prompt in prompts)
        settings = {"model": model, "temperature": 0, "max_tokens": 100}
        answers = (client.chat.completions.create(messages=chat, **settings) for chat in chats)
        return [answer.choices[0].message.content for answer in answers]


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("model", help="a quantized checkpoint")
    parser.add_argument("-o", "--out", type=Path, required=True, help="the adapter's folder")
    parser.add_argument("--threads")
    args = parser.parse_args()

    examples, prompts = make_data()
    threads = ["--threads", args.threads] if args.threads else []
    if not (args.out / "adapter_config.json").exists():
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "examples.jsonl")
            data.write_text("".join(json.dumps(example) + "\n" for example in examples))
            options = ["--method", "qlora", "--data", data, "-o", args.out, *threads]
            finetune = [sys.executable, "-m", "quantkit", "finetune", args.model]
            subprocess.run([*finetune, *options], check=True)
    replies = served_replies(args.model, prompts, ["--adapter", str(args.out), *threads])
    for prompt, reply in zip(prompts, replies, strict=True):
        print(f"{'ok  ' if follows(reply) else 'MISS'} {prompt} {reply!r}")
    print(f"{sum(map(follows, replies))} of {len(replies)} replies follow the format.")


if __name__ == "__main__":
    main()
