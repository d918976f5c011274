"""The commands and programs of docs/text.md work as typed, on a tiny encoder."""

import json
import re
import runpy
import shlex
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file

import distdispatch as dd
from distdispatch.cli.main import main
from distdispatch.encoders import pretrained
from distdispatch.recipes import text
from tests.processes import ROOT
from tests.tiny_text import write_corpora, write_encoder

PAGE = (ROOT / "docs/text.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


def changed(run):
    """The names of the weights that a run has moved from the pretrained ones."""
    with dd.open_weights("runs/base") as base, dd.open_weights(run) as trained:
        names = [name for name in base if "/kernel" in name and name in trained]
        return {name for name in names if not np.array_equal(base[name], trained[name])}


@pytest.mark.slow
def test_the_page_runs(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    write_corpora(tmp_path / "data")
    encoder = write_encoder(tmp_path / "bert")
    (encoder / "tokenizer.json").write_text(pretrained.find(str(encoder)).tokenizer.to_json())
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: encoder)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: str(encoder / name))
    monkeypatch.setitem(text.job.__kwdefaults__, "steps", 200)
    for program in blocks("py"):
        Path(program.split()[1]).write_text(program.replace("(400)", "(150)"))

    for line in "".join(blocks("sh")).replace("\\\n", "").splitlines():
        capfd.readouterr()
        program, *arguments = shlex.split(re.sub(r"--steps=\d{3}", "--steps=50", line))
        if program == "python":
            runpy.run_path(arguments[0], run_name="__main__")
        else:
            assert main(arguments) == 0, f"{line}\n{capfd.readouterr().err[-3000:]}"
    assert capfd.readouterr().out.strip() in ("pay", "save", "fly", "book")

    assert any("block0" in name for name in changed("runs/phases"))
    assert all("_head" in name for name in changed("runs/lora"))
    assert json.loads(Path("runs/pcgrad/metrics.jsonl").read_text().splitlines()[-1])["cosines"]
    fused = load_file("fused.safetensors")
    heads = {name: fused[f"{name}_head/kernel"].any() for name in ("intent", "domain", "pos")}
    assert heads == {"intent": True, "domain": False, "pos": True}
