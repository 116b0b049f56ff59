"""The default models come from a hub on a loopback port, which then goes away."""

import hashlib
import http.server
import sys
import threading

import pytest

from tests.helpers import read_json

NAME = "nvidia/parakeet-ctc-0.6b"


@pytest.fixture
def hub(project, home, monkeypatch):
    """A server that has the tiny model under one of the default names, and notes each download."""
    library = pytest.importorskip("huggingface_hub")

    class Files(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = home / "knowing" / self.path.rpartition("/")[2]
            is_there = self.path.startswith(f"/{NAME}/resolve/") and path.is_file()
            content = path.read_bytes() if is_there else b""
            self.send_response(200 if is_there else 404)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            print(f"The hub sends {self.path}", flush=True, file=sys.stderr)
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(library.constants, "ENDPOINT", address)
        monkeypatch.setattr(library.hf_api.api, "endpoint", address)
        monkeypatch.setattr(library.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(library.constants, "HF_HUB_CACHE", str(project.folder / "hub"))
        monkeypatch.setattr(library.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_a_download_is_announced_and_then_serves_a_machine_without_a_network(project, home, hub):
    def adapt(run, language, status=0):
        words = "--output", project.folder / run, "--language", language, "--minutes", 1e-6
        return project.call("adapt", home / "known", *words, "--disable_cuda", status=status)

    output = adapt("online", "en")
    assert output.index(f"Downloading {NAME}, ") < output.index("/model.safetensors\n")

    hub.shutdown()
    hub.server_close()
    output = adapt("offline", "en")
    assert read_json(project.folder / "offline/adapt.json")["chosen"] == NAME
    assert "Downloading" not in output and "whisper-small: not tried, since it is not on" in output
    output = adapt("czech", "cs", status=2)
    assert (
        "No model can be used" in output and "give it as --models" in output and NAME not in output
    )
