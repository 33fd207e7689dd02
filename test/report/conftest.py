"""A phantom whose answers are known, and headless Chromium driven through its DevTools pipe."""

import itertools
import json
import os
import shutil
import subprocess
import time

import numpy as np
import pytest

from beam3r.geometry.grid import Grid, Image

# Chromium's own services must not reach out either, so no host name resolves.
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
    "--remote-debugging-pipe",
]


class Browser:
    def __init__(self, program, profile):
        flags = [*FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", program, *flags, "about:blank"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._numbers, self._unread, self._session, self.events = itertools.count(1), b"", {}, []
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", flatten=True, **target)
        for domain in "Network", "Runtime", "Log":
            self.send(f"{domain}.enable")
        self.send("Emulation.setDeviceMetricsOverride", width=1400, height=1800, deviceScaleFactor=1, mobile=False)

    def send(self, method, **params):
        request = {"id": next(self._numbers), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while True:
            while b"\0" not in self._unread:
                chunk = self._process.stdout.read1()
                assert chunk, "Chromium has ended"
                self._unread += chunk
            text, self._unread = self._unread.split(b"\0", 1)
            if (message := json.loads(text)).get("id") == request["id"]:
                return message["result"]
            self.events.append(message)

    def run(self, script):
        answer = self.send("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def open(self, path):
        self.events.clear()
        assert "errorText" not in self.send("Page.navigate", url=path.as_uri())
        deadline = time.monotonic() + 120
        while self.run("document.body?.dataset.state") not in ("ready", "failed"):
            assert time.monotonic() < deadline and not self.errors(), self.errors()
            time.sleep(0.1)
        assert self.run("document.body.dataset.state") == "ready", self.texts("#status")

    def errors(self):
        return [each for each in self.events if "exceptionThrown" in each["method"] or "'level': 'error'" in str(each)]

    def requests(self):
        return [each["params"]["request"]["url"] for each in self.events if each["method"].endswith("WillBeSent")]

    def texts(self, selector):
        return self.run(f"[...document.querySelectorAll({selector!r})].map(node => node.textContent)")

    def set(self, selector, value):
        self.run(f"{{const n = document.querySelector({selector!r}); n.value = {value!r}; n.oninput()}}")

    def click(self, selector, across=0.5, down=0.5):
        box = self.run(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")
        place = {"x": box["x"] + across * box["width"], "y": box["y"] + down * box["height"]}
        for kind in "mousePressed", "mouseReleased":
            self.send("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def close(self):
        self._process.communicate(timeout=60)  # Chromium ends when its pipe does


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def browser(chromium):
    yield chromium
    assert chromium.errors() == []


class Phantom:
    """A water box of 80 x 60 x 48 mm about the origin, in air, on voxels of 2 x 2 x 3 mm.

    The dose is 2 Gy at the origin and linear, so interpolation is exact. Label 7 is a block to the left, back and head.
    """

    grid = Grid((20, 40, 50), (2.0, 2.0, 3.0), (-49.0, -39.0, -28.5))
    x, y, z = np.moveaxis(grid.to_mm(np.moveaxis(np.indices(grid.shape_zyx)[::-1], 0, -1)), -1, 0)
    water = (abs(x) < 40) & (abs(y) < 30) & (abs(z) < 24)
    block = (abs(x - 20) < 10) & (abs(y - 10) < 10) & (abs(z - 12) < 6)

    @staticmethod
    def gy_at(x, y, z):
        return 2 + 0.01 * x - 0.02 * y + 0.005 * z

    ct = Image(grid, np.where(water, 0, -1000).astype(np.int16))
    dose = Image(grid, (water * gy_at(x, y, z)).astype(np.float32))
    labels = Image(grid, (7 * block + 300 * (water & (x < -20))).astype(np.uint16))


@pytest.fixture
def phantom():
    return Phantom
