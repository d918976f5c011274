"""A classifier in transformers on PyTorch, which trains or predicts for each line that it reads.

It runs in an environment of its own, and does the same work as a job file's task: mean pooling,
frozen word vectors, dropout, AdamW and clipping.
"""

import sys

import numpy as np
import torch
import transformers


def main(encoder_name: str, path: str) -> None:
    with np.load(path) as file:
        stored = {name: torch.tensor(file[name], dtype=torch.int64) for name in file}
    encoder = transformers.AutoModel.from_pretrained(encoder_name, add_pooling_layer=False)
    encoder.get_input_embeddings().requires_grad_(False)
    head = torch.nn.Linear(encoder.config.hidden_size, int(stored["classes"]))
    weights = [w for w in (*encoder.parameters(), *head.parameters()) if w.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-8, fused=True)  # The default of their Trainer.

    def logits(ids: torch.Tensor) -> torch.Tensor:
        mask = ids != encoder.config.pad_token_id
        hidden = encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return head((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    def of(kind: str) -> list[torch.Tensor]:
        return [array for name, array in stored.items() if name.startswith(kind)]

    for line in sys.stdin:
        encoder.train(line.strip() == "train")
        if encoder.training:
            for ids, labels in zip(of("train"), of("label"), strict=True):
                torch.nn.functional.cross_entropy(logits(ids), labels).backward()
                torch.nn.utils.clip_grad_norm_(weights, 1.0)
                optimizer.step()
                optimizer.zero_grad()
        else:
            with torch.inference_mode():
                for ids in of("predict"):
                    logits(ids).softmax(-1).numpy()
        print(f"torch {torch.__version__}, transformers {transformers.__version__}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
