import html
import json
import os
import re
import shutil
import subprocess

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]
# A headless window cannot be as narrow as a phone, but a frame can.
PROBE = """<script>
const all = () => [...document.querySelectorAll("iframe")];
onload = () => document.body.textContent = JSON.stringify(all().map(frame => {
  const page = frame.contentDocument, root = page.documentElement;
  return {
    overflow: root.scrollWidth - root.clientWidth,
    charts: [...page.querySelectorAll("svg")].filter(svg => svg.getBoundingClientRect().width > 280).length,
    fetched: frame.contentWindow.performance.getEntriesByType("resource").length,
    injected: [...page.querySelectorAll("b")].filter(b => b.textContent.includes("[red]")).length,
    named: page.body.innerText.includes("<b>[red]=1+1 $(x)'"),
  };
}));
</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="no Chromium on PATH")
def test_the_page_fits_desktop_and_phone_and_fetches_nothing(hostile, tmp_path):
    page = hostile.to_html()
    assert not re.search(r"""(?:src|href)=["'](?!#|data:)|url\((?!#)|@import|<script""", page)
    frames = (f'<iframe width="{width}" srcdoc="{html.escape(page)}"></iframe>' for width in (1200, 375))
    harness = tmp_path / "frames.html"
    harness.write_text(f'<!DOCTYPE html><meta charset="utf-8">{PROBE}{"".join(frames)}', "utf-8")
    command = [CHROMIUM, *FLAGS, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", harness.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1])
    assert seen == [{"overflow": 0, "charts": 4, "fetched": 0, "injected": 0, "named": True}] * 2
