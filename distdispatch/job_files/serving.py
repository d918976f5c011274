"""The files that go with an exported job: its tokenizer, its labels and an example."""

import json
from collections.abc import Sequence

from distdispatch.job_files.job import FileJob

NAMES = ("tokenizer.json", "labels.json", "example.py")
_EXAMPLE = """\
import json, pathlib, tensorflow as tf, tokenizers

folder, task = pathlib.Path(__file__).parent, {task!a}
tokenizer = tokenizers.Tokenizer.from_file(folder / "tokenizer.json").compile()
labels = json.loads((folder / "labels.json").read_text("utf-8"))[task]
model = tf.saved_model.load(str(folder))
rows = tokenizer.encode_batch({texts!a})
inputs = {inputs}
for row, output in zip(rows, model.signatures[task](**inputs)[{output!a}].numpy()):
    print({answer})
"""
_TEXTS = ["My card has not arrived yet.", "Thank you!"]
_IDS = "ids=tf.constant([row.ids for row in rows])"
_SEGMENTS = "segments=tf.constant([row.type_ids for row in rows])"
_ANSWERS = {
    "classification": "labels[output.argmax()]",
    "multilabel": "[label for label, chance in zip(labels, output) if chance > 0.5]",
    # A word's tag is that of its first piece.
    "tagging": "[(tokenizer.id_to_token(i), labels[n]) for i, n in zip(row.ids, output.argmax(1))]",
}


def files_of(job: FileJob, tasks: Sequence[str]) -> dict[str, bytes]:
    """Returns their contents by name. The example calls the first of `tasks`."""
    kind = job.kinds[tasks[0]]
    inputs = [_IDS, _SEGMENTS][: len(kind.model.inputs)]
    example = _EXAMPLE.format(
        task=kind.name,
        texts=[tuple(_TEXTS)] if kind.task.joins_pair else _TEXTS,
        inputs=f"dict({', '.join(inputs)})",
        output=kind.output,
        answer=_ANSWERS.get(kind.task.kind, "output.tolist()"),
    )
    labels = {name: job.record.labels[name] for name in tasks}
    contents = job.record.tokenizer.to_json(), json.dumps(labels, ensure_ascii=False), example
    return {name: text.encode() for name, text in zip(NAMES, contents, strict=True)}
