"""The key-value store through which ranks find each other and report failures."""

import os
import socket
import time
from dataclasses import replace
from datetime import timedelta
from urllib.parse import urlparse

import torch.distributed as dist

from asr.distributed.cluster import Cluster, variable
from asr.support.errors import InputError, RunError

# Ranks may start minutes apart on a busy cluster, however short the user's limit for a hang.
_MIN_MEETING_SECONDS = 300


def meeting_time(cluster: Cluster) -> timedelta:
    return timedelta(seconds=max(cluster.timeout, _MIN_MEETING_SECONDS))


def host_store(cluster: Cluster) -> tuple[dist.Store, Cluster]:
    """The launcher's store, which outlives any rank, and the cluster that knows its address."""
    url = cluster.url or "tcp://127.0.0.1:0"
    if url == "env://":
        url = f"tcp://{variable('MASTER_ADDR')}:{variable('MASTER_PORT')}"
    if url.startswith("file://"):
        cluster = replace(cluster, url=f"{url.partition('?')[0]}.{os.getpid()}")
        return connect_to_launcher(cluster), cluster
    host, port = _address(url)
    try:
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"--dist_url {url} cannot be opened: {error.strerror}. Leave it out to take a free "
            "port."
        ) from None
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, replace(cluster, url=f"tcp://{f'[{host}]' if ':' in host else host}:{port}")


def connect_to_launcher(cluster: Cluster) -> dist.Store:
    assert cluster.url
    if cluster.url.startswith("file://"):
        return dist.FileStore(cluster.url.removeprefix("file://"), -1)
    return dist.TCPStore(*_address(cluster.url), timeout=meeting_time(cluster))


def meet(cluster: Cluster) -> dist.Store:
    """The store of ranks that torchrun or srun started."""
    assert cluster.url and cluster.rank is not None
    try:
        meeting = dist.rendezvous(
            cluster.url, cluster.rank, cluster.size, timeout=meeting_time(cluster)
        )
        return _fresh_namespace(next(meeting)[0], cluster.rank, cluster.size, meeting_time(cluster))
    except (RuntimeError, ValueError) as error:
        raise RunError(
            f"Rank {cluster.rank} could not meet the other ranks at {cluster.url}: {error}\n"
            "Check MASTER_ADDR and MASTER_PORT, and that srun or torchrun started every rank."
        ) from None


def _fresh_namespace(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Agree on a prefix that no earlier attempt used.

    torchrun keeps its store across restarts, dead workers' addresses and all, and its agents need
    not agree on the count of restarts. So each rank asks rank 0, under a name that is new.
    """
    if rank:
        question = os.urandom(8).hex()
        store.set(f"asr/asks/{rank}", question)
        prefix = store.get(f"asr/answer/{question}").decode()
        store.set(f"asr/received/{question}", "yes")
        return dist.PrefixStore(prefix, store)
    prefix, waiting = f"asr/{os.urandom(8).hex()}", set(range(1, size))
    deadline = time.monotonic() + timeout.total_seconds()
    while waiting:
        for other in sorted(waiting):
            question = store.get(f"asr/asks/{other}").decode()
            answer = store.compare_set(f"asr/answer/{question}", "", prefix).decode()
            if answer == prefix and store.check([f"asr/received/{question}"]):
                waiting.remove(other)
        if time.monotonic() > deadline:
            raise RuntimeError(f"the ranks {sorted(waiting)} never came")
        time.sleep(0.02)
    return dist.PrefixStore(prefix, store)


def _address(url: str) -> tuple[str, int]:
    try:
        parts = urlparse(url)
        if parts.scheme == "tcp" and parts.hostname and parts.port is not None:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(f"--dist_url {url}: write tcp://HOST:PORT, file:///PATH or env://.")
