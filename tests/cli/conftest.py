import json
import types

import pytest

from distdispatch.cli.main import main


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(*arguments, status=0):
        capfd.readouterr()
        found = main(list(map(str, arguments)))
        out, err = capfd.readouterr()
        assert found == status, err
        parsed = json.loads(out) if "--json" in arguments and not status else None
        return types.SimpleNamespace(out=out, err=err, json=parsed)

    return run
