"""The place in a file that a script reads while it trains."""

import gzip
import random

import pytest

from ftrun.worker.saving import files


@pytest.mark.parametrize("opening", [open, gzip.open])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_text_file_that_is_iterated_over_goes_on_with_the_next_line(tmp_path, opening, encoding, newline):
    dice = random.Random(0)
    lines = [f"{number} {'é語x' * dice.choice([0, 3, 40, 4000])}\n" for number in range(60)]
    with opening(tmp_path / "text", "wt", encoding=encoding, newline=newline) as file:
        file.writelines(lines)
    with opening(tmp_path / "text", "rt", encoding=encoding) as file:
        positions = [files.position(file) for _ in file]
        for number in dice.sample(range(len(lines)), 20):
            files.go_to(file, positions[number])
            assert list(file) == lines[number + 1 :]


def test_a_file_with_other_lines_is_not_taken_for_the_same(tmp_path):
    (tmp_path / "text").write_text("one\ntwo\n")
    with open(tmp_path / "text") as file:
        next(file)
        position = files.position(file)
    (tmp_path / "text").write_text("three\nfour\n")
    with open(tmp_path / "text") as file, pytest.raises(LookupError, match="does not give the same lines"):
        files.go_to(file, position)


def test_a_rank_that_reads_its_share_of_a_file_goes_on_there(tmp_path):
    (tmp_path / "text").write_text("".join(f"line {number}\n" for number in range(9000)))
    with open(tmp_path / "text") as file, open(tmp_path / "text") as restarted:
        file.seek(12_345), restarted.seek(12_345)
        for _ in range(2000):
            next(file)
        files.go_to(restarted, files.position(file))
        assert next(restarted) == next(file)
