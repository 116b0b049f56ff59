"""Start the server, and stop it without losing a request."""

import argparse
import asyncio
import contextlib
import os
import re
import signal
import socket
import ssl
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import uvicorn
from starlette.types import ASGIApp

from asr.curation.review import Review
from asr.inference.recognizer import Recognizer
from asr.inference.route import InferenceOptions
from asr.runs.run import Run
from asr.serving.app import make_app
from asr.serving.guard import is_loopback
from asr.serving.live import MAX_MESSAGE_BYTES
from asr.serving.reviewing import review_routes, validation_of
from asr.serving.service import Model, Service
from asr.support import cli
from asr.support.defaults import ServingLimits, SubtitleStyle
from asr.support.errors import InputError, RunError
from asr.support.log import log

_STREAM_DRAIN_SECONDS = 60  # The longest that a stop waits for live streams to get their last text.


class Server(uvicorn.Server):
    def __init__(self, args: argparse.Namespace, listener: socket.socket) -> None:
        self._listener = listener
        self.service, app = _load(args)
        config = uvicorn.Config(
            app,
            lifespan="off",
            log_level="warning",
            server_header=False,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            ssl_certfile=args.certificate,
            ssl_keyfile=args.private_key,
        )
        super().__init__(config)
        host, port = listener.getsockname()[:2]
        host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        scheme = "https" if args.certificate else "http"
        self.url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"

    def work(self) -> None:
        """Run the models on this thread and HTTP on another, until `should_exit` is set."""

        def answer() -> None:
            try:
                self.run([self._listener])
            finally:
                self.service.worker.stop()

        threading.Thread(target=answer, daemon=True).start()
        self.service.worker.run()
        if not self.should_exit:
            raise RunError("The server has stopped on the error above.")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Let live streams finish first, since uvicorn waits only for other requests."""
        self.service.closing.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STREAM_DRAIN_SECONDS):
                while self.service.streams.num_taken:
                    await asyncio.sleep(0.02)
        await super().shutdown(sockets)


def serve(args: argparse.Namespace) -> int:
    with listen(args) as listener:
        server = Server(args, listener)
        with _stopping_at_signals(server):
            names = " and ".join(model.name for model in server.service.models)
            log.info(f"Serving {names} at {server.url}\nOpenAI's clients take {server.url}/v1")
            server.work()
    return 0


def listen(args: argparse.Namespace) -> socket.socket:
    """Check the address, the key and the certificate, and open the port before a model loads."""
    if args.api_key is not None and not re.fullmatch(r"[!-~]+", args.api_key):
        raise InputError("The API key must be ASCII letters, digits or marks, without spaces.")
    if args.certificate:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                args.certificate, args.private_key, ""
            )
        except OSError as error:
            raise InputError(
                f"--certificate {args.certificate} and its key cannot be used: {error.strerror}. "
                "Give PEM files without a password."
            ) from None
    try:
        if args.port >= 2**16:
            raise OSError(0, "Ports end at 65535")
        found = socket.getaddrinfo(args.host, args.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        is_local = is_loopback(str(address[0]))
        if not (is_local or args.api_key):
            raise InputError(
                f"--host {args.host} lets other machines in, so it needs an API key. Set one, as "
                "with: export ASR_API_KEY=$(openssl rand -hex 16)"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise InputError(
            f"Port {args.port} of {args.host} cannot be opened: {reason}. Give another --port or "
            "--host."
        ) from None
    if not (is_local or args.certificate):
        log.warning(
            "Without --certificate, the key and the audio cross the network unencrypted, and "
            "browsers keep the microphone from the page."
        )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def _load(args: argparse.Namespace) -> tuple[Service, ASGIApp]:
    paths = [args.run["path"], *map(Path, (args.runs or ())[1:])]
    runs = [Run.open(**args.run | {"path": path, "data": None}) for path in paths]
    review = None
    if args.review:
        review = Review(args.review, args.corrections, Run.open(**args.run))
        log.info(f"Decisions on the {len(review):,} utterances go to {review.file.path}.")
    options, device = cli.options(InferenceOptions, args), "cpu" if args.disable_cuda else None
    models = [
        Model(name, Recognizer(run, options, device), run.config.data.text.language)
        for name, run in zip(_names(paths), runs)
    ]
    first = models[0].recognizer
    service = Service(
        models,
        cli.options(ServingLimits, args),
        cli.options(SubtitleStyle, args),
        tuple(first.read_hotwords(args.hotwords)) if args.hotwords else (),
        cli.stream_options(args),
    )
    for _, recognizer, _ in models:  # Wrong settings show now, and the kernels are compiled.
        recognizer.stream(hotwords=service.hotwords, **service.stream_options)
        hiss = np.random.default_rng(0).normal(0, 0.01, recognizer.sample_rate)
        recognizer.transcribe(hiss, hotwords=service.hotwords)
    routes = review_routes(review, runs[0], validation_of(runs[0], first)) if review else None
    return service, make_app(service, args.api_key, routes)


def _names(paths: list[Path]) -> list[str]:
    """Name each run by its folder, and add as much of the path as tells the two apart."""
    folders = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100
    if len(set(folders)) < len(folders):
        raise InputError(f"--checkpoint_path names {paths[0]} twice. Give two different runs.")
    if len({folder.name for folder in folders}) == len(folders):
        return [folder.name for folder in folders]
    top = os.path.commonpath([folder.parent for folder in folders])
    return [str(folder.relative_to(top)) for folder in folders]


@contextlib.contextmanager
def _stopping_at_signals(server: Server) -> Iterator[None]:
    def stop(number: int, _frame: object) -> None:
        if server.should_exit and number == signal.SIGINT:
            raise KeyboardInterrupt
        server.should_exit = True
        log.info("Finishing the requests that are under way. Ctrl-C stops at once.")

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
