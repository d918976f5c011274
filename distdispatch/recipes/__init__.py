"""Runnable jobs that double as examples. Each module has a `job` function."""

BUILT_IN = {
    "digits": "three tasks on one shared trunk",
    "functions": "four functions on a (5, 5, 5) tensor, through the Dispatcher",
    "gan": "a critic and a generator, five steps to one, with a gradient penalty",
    "contrastive": "halves of digits, matched against negatives from every device",
    "augment": "one of several image augmentations per step",
    "supernet": "64 paths through shared layers, then ranked on held-out data",
    "ensemble": "one of several trained models per batch, through the Dispatcher",
    "text": "a pretrained BERT, fine-tuned on three tasks",
}
