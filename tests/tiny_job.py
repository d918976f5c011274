"""A job file with all five kinds of task, on files that the tiny encoder can learn."""

import csv
import json

import numpy as np

from tests.tiny_text import write_encoder

INTENTS = {"pay": "NA", "save": "007", "fly": "1.0", "book": "=book"}
FILLERS = ["the", "cat", "run", "fast"]
TASKS = {
    "intent": 'kind = "classification"\ntrain = "tickets.csv"\ntext = "text"\nlabel = "category"',
    "topics": 'kind = "multilabel"\ntrain = "tickets.csv"\ntext = "text"\nlabel = "topics"',
    "likeness": 'kind = "regression"\ntrain = "pairs.tsv"\ntext = [2, 3]\nlabel = 1',
    "animals": 'kind = "tagging"\ntrain = "animals.conll"\ntext = 1\nlabel = 2',
    "search": 'kind = "embedding"\ntrain = "pairs.jsonl"\ntext = ["query", "answer"]',
}


def write_rows(path, rows, **options):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows(rows)
    return path


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def tags_of(words):
    """A run of cats is one span."""
    before = ["", *words]
    cats = [("I" if "cat" in before[i] else "B") + "-CAT" for i in range(len(words))]
    return [tag if "cat" in word else "O" for word, tag in zip(words, cats, strict=True)]


def write_files(folder, rows=80):
    rng = np.random.default_rng(0)

    def filler(most, words=FILLERS):
        return rng.choice(words, rng.integers(1, most)).tolist()

    tickets = [["id", "text", "category", "topics"]]
    for number in range(rows):
        word, words = list(INTENTS)[4 * number // rows], filler(7)  # Sorted by label.
        topics = ";".join(sorted({"cat", "fast"} & set(words)))
        tickets.append([f"{number:04}", " ".join([*words, word, word]), INTENTS[word], topics])
    write_rows(folder / "tickets.csv", tickets)
    pairs = [(filler(5), filler(5)) for _ in range(rows)]
    scored = [[1000 + 50 * b.count("cat") / len(b), " ".join(a), " ".join(b)] for a, b in pairs]
    write_rows(folder / "pairs.tsv", scored, delimiter="\t")
    sentences = [filler(30, ["the", "cats", "runs", "fast"]) for _ in range(rows)]
    lines = ("".join(map("{} {}\n".format, words, tags_of(words))) for words in sentences)
    (folder / "animals.conll").write_text("\n".join(lines))
    keys = [" ".join(filler(4, list(INTENTS))) for _ in range(rows)]
    records = ({"query": f"{key} {filler(2)[0]}", "answer": f"the {key}"} for key in keys)
    (folder / "pairs.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))


def write_job(folder, tasks=TASKS, settings="steps = 10", each=""):
    """Writes job.toml, and the files and the encoder if they are not there."""
    if not (folder / "bert").exists():
        folder.mkdir(exist_ok=True)
        write_encoder(folder / "bert")
        write_files(folder)
    tables = "".join(f"\n[tasks.{name}]\n{TASKS[name]}\n{each}\n" for name in tasks)
    top = f'encoder = "bert"\nbatch_size = 8\nlearning_rate = 2e-3\n{settings}\n'
    (folder / "job.toml").write_text(top + tables)
    return folder / "job.toml"
