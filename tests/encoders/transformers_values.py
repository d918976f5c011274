"""Writes the token ids and hidden states that transformers gives. It needs PyTorch."""

import json
import sys
from pathlib import Path

import torch
import transformers

folder = Path(sys.argv[1])
request, answers = json.loads((folder / "request.json").read_text("utf-8")), {}
for name, with_states in request["encoders"].items():
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [text if isinstance(text, str) else tuple(text) for text in request["texts"]]
    rows = [
        tokenizer(*[t] if isinstance(t, str) else t, truncation=True, max_length=48) for t in texts
    ]
    answers[name] = {"ids": [row["input_ids"] for row in rows]}
    if with_states:
        model = transformers.AutoModel.from_pretrained(name)
        with torch.no_grad():
            inputs = (
                {key: torch.tensor([value]) for key, value in row.items()} for row in rows[:6]
            )
            answers[name]["states"] = [model(**one).last_hidden_state[0].tolist() for one in inputs]
(folder / "answers.json").write_text(json.dumps(answers))
