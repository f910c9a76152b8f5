"""The programs that read an export, from `make consumers` or the PATH. Servers listen on loopback only."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

INSTALLED = Path(__file__).parents[1] / ".venv" / "consumers"
PATH = os.pathsep.join([*map(str, INSTALLED.glob("conda-*/bin")), os.environ["PATH"]])
_OPENER = build_opener(ProxyHandler({}))


def folder(name):
    return INSTALLED / name if (INSTALLED / name).is_dir() else pytest.skip(f"`make consumers` installs {name}")


def program(name):
    return shutil.which(name, path=PATH) or pytest.skip(f"`make consumers` installs {name}")


def post(url, body):
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with _OPENER.open(request, timeout=60) as reply:
        return json.load(reply)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


@contextmanager
def _serving(command, health, environment=None):
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            for _ in range(600):
                with suppress(OSError), _OPENER.open(health, timeout=5):
                    break
                assert server.poll() is None, f"{command[0]} ended"
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


@contextmanager
def llama_server(gguf):
    """Yields its URL."""
    url = f"http://127.0.0.1:{(port := _free_port())}"
    options = ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", "2048", "--threads", "1", "--offline"]
    with _serving([program("llama-server"), "--model", gguf, "--jinja", *options], f"{url}/health"):
        yield url


@contextmanager
def ollama(home):
    """Yields its URL, and a function that runs `ollama create NAME` in a folder."""
    host, binary = f"127.0.0.1:{_free_port()}", program("ollama")
    environment = {"PATH": PATH, "HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}

    def create(name, where):
        done = subprocess.run([binary, "create", name], cwd=where, env=environment, capture_output=True, text=True)
        assert not done.returncode, done.stderr[-1000:]

    with _serving([binary, "serve"], f"http://{host}/api/version", environment):
        yield f"http://{host}", create
