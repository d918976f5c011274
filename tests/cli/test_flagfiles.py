"""Flags as people type them, in files as editors save them."""

import pytest
from absl import flags
from hypothesis import given, settings
from hypothesis import strategies as st

from distdispatch.cli import flagfiles

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_flagfile_reads_however_it_was_saved(cli, tmp_path, encoding, newline):
    lines = ["# mix", "", "  --weights=café=3,b=1  ", "--steps 8 # short", "\t--json"]
    (tmp_path / "a b.flags").write_bytes(newline.join(lines).encode(encoding))
    found = cli("plan", "--flagfile=a b.flags", "--json").json
    assert found["expected_picks"] == {"café": 6, "b": 2}


@pytest.mark.parametrize(
    "encoding, word", [("shift_jis", "日本語表"), ("cp1252", "café"), ("cp1251", "русский")]
)
def test_stray_bytes_harm_no_comment_and_are_refused_in_a_flag(cli, tmp_path, encoding, word):
    text = f"# {word}\n--weights=a=3,b=1 # {word}\n--steps=8\n"
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert cli("plan", "--flagfile=a", "--json").json["expected_picks"] == {"a": 6, "b": 2}
    (tmp_path / "a").write_bytes(f"{text}--weights={word}=1\n".encode(encoding))
    message = " ".join(cli("plan", "--flagfile=a", status=2).err.split())
    assert "Line 4 of a" in message and "Save the file as UTF-8" in message


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(" #='\"é\\/a-", max_size=8))
def test_recorded_flags_read_back(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "recorded.flags"
    values = flags.FlagValues()
    flags.DEFINE_multi_string("from", [text, "b"], "", flag_values=values)
    flags.DEFINE_bool("shuffle", False, "", flag_values=values)
    flags.DEFINE_integer("steps", None, "", flag_values=values)
    path.write_text(flagfiles.to_text(values[name] for name in values), "utf-8")
    assert flagfiles.expand([f"--flagfile={path}"]) == [f"--from={text}", "--from=b", "--noshuffle"]


def test_a_flagfile_that_includes_itself_is_refused(cli, tmp_path):
    (tmp_path / "a").write_text("--flagfile=a")
    assert "includes itself" in cli("--flagfile=a", status=2).err


@pytest.mark.parametrize("text", ["1e4", "1E+4", "0.1e5", "10000.0", "10_000", " 1e4", "0x2710"])
def test_a_whole_number_may_be_written_in_any_exact_way(cli, text):
    found = cli("plan", "--weights=a=1", f"--steps={text}", "--json").json
    assert found["expected_picks"] == {"a": 10000}


@pytest.mark.parametrize(
    "flag, remedy",
    [
        *((f"--steps={t}", "whole number") for t in ("1.5", "10,000", "10k", "", "nan", "1e9999")),
        ("--steps=10.000", "whole number"),
        ("--steps=0e0", "range"),
        ("--temperature=0,5", "give a number"),
    ],
)
def test_other_numbers_are_refused_in_plain_words(cli, flag, remedy):
    message = cli("plan", "--weights=a=1", flag, status=2).err
    assert flag in message and remedy in message
