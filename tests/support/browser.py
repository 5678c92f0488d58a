"""A page as the real Chromium has understood it."""

import os
import shutil
import subprocess
import tempfile
from html.parser import HTMLParser

import pytest
from support.jobs import PATIENCE_S

_OFFLINE = (
    *("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
)
_VOID = ("meta", "img", "br", "link")


class Page(HTMLParser):
    """Its elements, and the text within each one that has an id."""

    def __init__(self, html):
        super().__init__()
        self.elements, self._text, self._open = [], {}, [None]
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag not in _VOID:
            self._open.append(dict(attrs).get("id"))

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        for name in set(self._open):
            self._text.setdefault(name, []).append(data)

    def text(self, element_id=None):
        return " ".join(" ".join(self._text[element_id]).split())


def browse(path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") == "true" and os.geteuid() == 0 else pytest.skip)("install chromium")
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = "--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={profile}", *_OFFLINE, *as_root
        done = subprocess.run([chromium, *flags, "--dump-dom", path.as_uri()], capture_output=True, timeout=PATIENCE_S)
    assert done.returncode == 0 and b"Content Security Policy" not in done.stderr, done.stderr
    return Page(done.stdout.decode())
