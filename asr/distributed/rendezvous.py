"""Let ranks meet at a key-value store, and learn there who shares which cores and which network."""

import collections
import contextlib
import fcntl
import ipaddress
import json
import os
import socket
import struct
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple
from urllib.parse import urlparse

import torch.distributed as dist

from asr.distributed.cluster import Cluster, required_env
from asr.support.errors import InputError, RunError
from asr.support.parallel import allowed_cores

# Ranks may start minutes apart on a busy cluster, however short the user's limit for a hang.
_MIN_MEETING_SECONDS = 300
_SIOCGIFADDR = 0x8915


def meeting_timeout(cluster: Cluster) -> timedelta:
    return timedelta(seconds=max(cluster.timeout, _MIN_MEETING_SECONDS))


def host_store(cluster: Cluster) -> tuple[dist.Store, Cluster]:
    """Open the launcher's store, which outlives any rank, and put its address in the cluster."""
    url = cluster.url or "tcp://127.0.0.1:0"
    if url == "env://":
        url = f"tcp://{required_env('MASTER_ADDR')}:{required_env('MASTER_PORT')}"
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
    return dist.TCPStore(*_address(cluster.url), timeout=meeting_timeout(cluster))


def meet(cluster: Cluster) -> dist.Store:
    """Connect to the store of ranks that torchrun or srun started."""
    assert cluster.url and cluster.rank is not None
    timeout = meeting_timeout(cluster)
    try:
        store, *_ = next(dist.rendezvous(cluster.url, cluster.rank, cluster.size, timeout=timeout))
        return _fresh_namespace(store, cluster.rank, cluster.size, timeout)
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
    with contextlib.suppress(ValueError):
        parts = urlparse(url)
        if parts.scheme == "tcp" and parts.hostname and parts.port is not None:
            return parts.hostname, parts.port
    raise InputError(f"--dist_url {url}: write tcp://HOST:PORT, file:///PATH or env://.")


class Neighbour(NamedTuple):
    machine: str
    cores: list[int]
    address: str | None  # The address from which this rank reaches the store.


def introduce(store: dist.Store, cluster: Cluster) -> list[Neighbour]:
    """Publish this rank's machine, cores and address, and return all ranks' once all have come."""
    url = cluster.url or ""
    host = os.environ.get("MASTER_ADDR") if url == "env://" else urlparse(url).hostname
    this_rank = Neighbour(socket.gethostname(), allowed_cores(), host and _address_towards(host))
    store.set(f"neighbour/{cluster.rank}", json.dumps(this_rank))
    keys = [f"neighbour/{rank}" for rank in range(cluster.size)]
    try:
        store.wait(keys, meeting_timeout(cluster))
    except RuntimeError:
        absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
        raise RunError(f"the ranks {absent} never came. Look at their output.") from None
    return [Neighbour(*json.loads(store.get(key))) for key in keys]


def share_of_cores(neighbours: Sequence[Neighbour], rank: int) -> float:
    """Count a rank's cores, each divided by the number of ranks that may run on it.

    srun may bind cores to each task, to each socket's tasks, or to none.
    """
    machine, cores, _ = neighbours[rank]
    users = collections.Counter(
        core for other in neighbours if other.machine == machine for core in other.cores
    )
    return round(sum(1 / users[core] for core in cores), 6)


def choose_interface(neighbours: Sequence[Neighbour], rank: int) -> None:
    """Have gloo listen where the other ranks can reach it, unless the user has said where.

    Left alone, it takes the address of the machine's own name, which on Debian is 127.0.1.1.
    """
    address = neighbours[rank].address
    addresses = filter(None, (neighbour.address for neighbour in neighbours))
    remote = [other for other in addresses if not ipaddress.ip_address(other).is_loopback]
    if address and remote and address not in remote:  # The store is on this machine.
        address = _address_towards(remote[0])
    if address and (name := _interface_of(address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _address_towards(host: str) -> str | None:
    """Return the local address on the route to `host`. A datagram's connect sends nothing."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return probe.getsockname()[0]
    return None


def _interface_of(address: str) -> str | None:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no IPv4 address.
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None
