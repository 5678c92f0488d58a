"""import-linter keeps the modules that write out of saves/verify. This keeps out the calls."""

import re

from support.jobs import REPO

WRITES = re.compile(
    r"os\.(rename|replace|remove|unlink|rmdir|mkdir|makedirs|link|symlink|truncate|utime|chmod|write|O_WRONLY|O_RDWR)\b"
    r"|\.(rename|unlink|rmdir|mkdir|touch|symlink_to|write_bytes|write_text|write)\("
    r"|open\(.*, \"(?!rb?\")[rwaxb+]+\""
)


def writing_files(folder):
    return [path.name for path in (REPO / "ftrun/saves" / folder).glob("*.py") if WRITES.search(path.read_text())]


def test_nothing_that_inspects_checkpoints_can_change_a_file():
    assert writing_files("verify") == []
    assert "aside.py" in writing_files("files"), "the pattern has stopped matching"
