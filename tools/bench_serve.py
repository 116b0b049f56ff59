"""Compare asr.serve's speed with asr.transcribe's, and then hold it under load with bad requests.

The baseline is the command's own call on all the files at once, without the time that it takes to
start. Each client sends its next file when it has the answer to its last.
"""

import argparse
import collections
import contextlib
import http.client
import io
import json
import random
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from benchmarking import Figure, hardware, median_seconds, read_rows, report

from asr import Recognizer
from asr.data import Audio, audio

_UPLOAD_MB, _AUDIO_SECONDS = 5, 120  # The server's limits in this benchmark.
_PATH, _BOUNDARY = "/v1/audio/transcriptions", "7d1f0c5e9a3b4c62"
_HEADERS = {"Content-Type": f"multipart/form-data; boundary={_BOUNDARY}"}


class Server(NamedTuple):
    pid: int
    port: int

    def post(self, content: bytes) -> tuple[int, str | None]:
        """Return the status and the text of the answer."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", _PATH, _form(content), _HEADERS)
            answer = connection.getresponse()
            return answer.status, json.load(answer).get("text")

    def drop(self, content: bytes, share: float) -> bool:
        """Send this share of a request, and leave without an answer."""
        body = _form(content)
        fields = _HEADERS | {"Host": "127.0.0.1", "Content-Length": str(len(body))}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(f"POST {_PATH} HTTP/1.1\r\n{head}\r\n".encode())
            connection.sendall(body[: round(share * len(body))])
            time.sleep(0.05)
        return True

    def resident_mb(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text(encoding="utf-8")
        return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) / 1024

    def num_handles(self) -> int:
        return sum(len(list(Path(f"/proc/{self.pid}", name).iterdir())) for name in ("fd", "task"))


def _form(content: bytes) -> bytes:
    head = f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    return head.encode() + content + f"\r\n--{_BOUNDARY}--\r\n".encode()


@contextlib.contextmanager
def started(flags: list[str]) -> Iterator[Server]:
    limits = ["--max_upload_mb", str(_UPLOAD_MB), "--max_audio_seconds", str(_AUDIO_SECONDS)]
    command = [sys.executable, "-m", "asr.serve", "--port", "0", *limits, *flags]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        ThreadPoolExecutor(1) as logger,
    ):
        assert process.stderr
        try:
            for line in process.stderr:
                if port := re.search(r" at http://127.0.0.1:(\d+)", line):
                    logger.submit(sys.stderr.writelines, process.stderr)
                    yield Server(process.pid, int(port[1]))
                    return
                sys.stderr.write(line)
            sys.exit("The server did not start.")
        finally:
            process.terminate()


def soak(
    server: Server, contents: list[bytes], texts: list[str], num_requests: int, num_clients: int
) -> list[Figure]:
    soundfile.write(
        overlong := io.BytesIO(), np.zeros(8000 * 2 * _AUDIO_SECONDS), 8000, format="FLAC"
    )
    faults: list[Callable[[bytes], bool]] = [
        lambda content: server.post(content[::-1])[0] == 400,
        lambda content: server.post(content[: len(content) // 2 + 1])[0] == 400,
        lambda content: server.post(content + bytes(2 * _UPLOAD_MB * 2**20))[0] == 413,
        lambda _: server.post(overlong.getvalue())[0] == 413,
        lambda content: server.drop(content, 0.5),
        lambda content: server.drop(content, 1),
    ]
    numbers, handles = (
        random.Random(0).choices(range(len(texts)), k=num_requests),
        server.num_handles(),
    )

    def send(position: int) -> tuple[str, float]:
        number = numbers[position]
        if position % 10 == 9:
            is_handled = faults[position // 10 % len(faults)](contents[number])
            outcome = "bad" if is_handled else "mishandled"
        else:
            outcome = "right" if server.post(contents[number]) == (200, texts[number]) else "wrong"
        return outcome, server.resident_mb()

    with ThreadPoolExecutor(num_clients) as clients:
        outcomes, sizes = zip(*clients.map(send, range(num_requests)))
    counts = collections.Counter(outcomes)
    fifths = [float(part.max()) for part in np.array_split(np.array(sizes), 5)]
    time.sleep(15)  # The server's idle threads end after 10 s.
    return [
        Figure(
            "good requests with a wrong answer",
            counts["wrong"],
            f"{counts['right']:,} are right",
            0,
        ),
        Figure(
            "bad requests with a wrong status",
            counts["mishandled"],
            f"{counts['bad']:,} are handled",
            0,
        ),
        Figure(
            "peak memory, last fifth / second fifth",
            fifths[-1] / fifths[1],
            f"{', '.join(f'{size:,.0f}' for size in fifths)} MB",
            at_most=1.05,
        ),
        Figure(
            "open files and threads, after / before",
            server.num_handles() / handles,
            f"{handles} before",
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--manifest", type=Path, required=True, help="of whole files")
    parser.add_argument("--files", type=int, default=100)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=2000, help="under load; 0 leaves that out")
    parser.add_argument("--precision")
    args = parser.parse_args()
    rows = read_rows(args.manifest)
    chosen = random.Random(0).sample(rows, min(args.files, len(rows)))
    paths = [args.manifest.parent / row["audio"] for row in chosen]
    contents = [path.read_bytes() for path in paths]
    seconds = sum(audio.probe(Audio(str(path))).seconds for path in paths)
    recognizer = Recognizer.load(args.run, precision=args.precision)
    texts = list(map(str, recognizer.transcribe_many(paths)))

    flags = [
        "--checkpoint_path",
        str(args.run),
        *(["--precision", args.precision] if args.precision else []),
    ]
    with started(flags) as server, ThreadPoolExecutor(args.clients) as clients:
        contenders: dict[str, Callable[[], object]] = {
            "server": lambda: list(clients.map(server.post, contents)),
            "command": lambda: list(recognizer.transcribe_many(paths)),
        }
        with recognizer.dedicated():
            times = median_seconds(contenders, recognizer.device, args.rounds)
        detail = ", ".join(f"{name} {seconds / spent:,.1f}" for name, spent in times.items())
        name = f"audio a second with {args.clients} clients, server / command"
        figures = [Figure(name, times["command"] / times["server"], detail, at_least=0.85)]
        if args.requests:
            figures += soak(server, contents, texts, args.requests, args.clients)
    report(f"{args.run} on {hardware(recognizer.device)}, {seconds:,.0f} s of audio", figures)


if __name__ == "__main__":
    main()
