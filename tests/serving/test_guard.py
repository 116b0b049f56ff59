"""Who may call the server, and what it serves."""

import shutil
import socket
import ssl
import subprocess

import pytest

httpx = pytest.importorskip("httpx")
websockets = pytest.importorskip("websockets")
connect = pytest.importorskip("websockets.sync.client").connect


def stream_status(server, **settings):
    try:
        with connect(f"ws{server.url[4:]}/v1/audio/stream", **settings):
            return 101
    except websockets.InvalidStatus as refusal:
        return refusal.response.status_code


def test_it_listens_on_loopback_and_any_other_address_needs_a_key(
    project, server, learned, monkeypatch
):
    assert server.url.startswith("http://127.0.0.1:")
    monkeypatch.setenv("ASR_API_KEY", "")
    flags = ["serve", "--checkpoint_path", learned[0], "--host", "0.0.0.0"]
    assert "needs an API key" in project.call(*flags, status=2)
    assert "The API key must be" in project.call(*flags, "--api_key", "", status=2)


def test_wrong_flags_are_named_before_anything_is_served(project, learned):
    flags = ["serve", "--checkpoint_path", learned[0]]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use. Give another --port" in project.call(
            *flags, "--port", taken.getsockname()[1], status=2
        )
    for words, message in [
        (["--port", 70000], "65535"),
        (["--certificate", project.config], "Give PEM files"),
        (["--corrections", "a"], "goes with --review"),
        ([learned[0], "--port", 0], "twice"),
        (["b", "c"], "one run, or two"),
        (["--chunk_seconds", 100, "--port", 0], "up to 60"),
    ]:
        assert message in project.call(*flags, *words, status=2)


def test_a_page_from_another_site_cannot_call_it(server, talk):
    def status(headers, path="/v1/audio/transcriptions"):
        method, files = (
            ("POST", {"file": talk[0].read_bytes()}) if "audio" in path else ("GET", None)
        )
        answer = httpx.request(method, server.url + path, headers=headers, files=files)
        assert not any(name.startswith("access-control") for name in answer.headers)
        return answer.status_code

    port = server.url.rpartition(":")[2]
    rebound = {"host": f"other.example:{port}", "sec-fetch-site": "same-origin"}
    foreign = [{"origin": o} for o in ("https://other.example", "null", "http://127.0.0.1:1")]
    foreign += [{"sec-fetch-site": "cross-site"}, {"sec-fetch-site": "same-site"}, rebound]
    assert {
        status(headers, path)
        for headers in foreign
        for path in ("/v1/audio/transcriptions", "/settings")
    } == {403}
    assert status({"origin": server.url}) == status({"host": f"localhost:{port}"}) == 200
    link = {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}
    assert (status(link, "/"), status(link, "/settings")) == (200, 403)
    assert stream_status(server, origin="https://other.example") == 403
    assert stream_status(server, origin=server.url) == stream_status(server) == 101
    assert "frame-ancestors 'none'" in httpx.get(server.url).headers["content-security-policy"]


def test_it_serves_no_file_but_its_page(server, talk):
    for path in [
        "/page/%2e%2e/app.py",
        "/page/",
        "/docs",
        "/openapi.json",
        "/review/0/audio",
        talk[0],
    ]:
        assert httpx.get(f"{server.url}{path}").status_code == 404


def test_with_a_key_only_the_page_and_the_health_check_are_open(
    project, serving, learned, monkeypatch
):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    pem, words = project.folder / "server.pem", "req -x509 -newkey ed25519 -nodes -subj /CN=test"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", f"{pem}.key", "-out", pem]
    subprocess.run(["openssl", *words.split(), *more], check=True, capture_output=True)
    monkeypatch.setenv("ASR_API_KEY", "s3cret/+")
    flags = [
        "--certificate",
        pem,
        "--private_key",
        f"{pem}.key",
        "--review",
        learned[1] / "test.json",
    ]
    trust = ssl.create_default_context(cafile=pem)
    with (
        serving(
            "--checkpoint_path", learned[0], *flags, "--corrections", project.folder / "c"
        ) as server,
        httpx.Client(base_url=server.url, verify=trust) as client,
    ):
        assert {client.get(path).status_code for path in ("/", "/health", "/page/main.js")} == {200}
        right = {"authorization": "Bearer s3cret/+", "host": "speech.example"}
        for path in ("/v1/models", "/settings", "/review", "/review/0/audio"):
            assert client.get(path, headers=right).status_code == 200
            for wrong in (b"", b"Bearer", b"Bearer s3cret", b"Basic s3cret/+", "Bearer é".encode()):
                answer = client.get(path, headers={"authorization": wrong})
                assert (answer.status_code, answer.json()["error"]["code"]) == (
                    401,
                    "invalid_api_key",
                )
        assert client.post("/v1/audio/transcriptions").status_code == 401
        assert client.put("/review/0").status_code == stream_status(server, ssl=trust) == 401
        assert stream_status(server, ssl=trust, subprotocols=["asr", "key.00"]) == 401
        assert (
            stream_status(
                server, ssl=trust, additional_headers={"authorization": right["authorization"]}
            )
            == 101
        )
