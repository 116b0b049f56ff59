"""What ranks learn of each other before they connect: who shares cores, and on which network."""

import collections
import contextlib
import fcntl
import ipaddress
import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlparse

import torch.distributed as dist

from asr.distributed.cluster import Cluster
from asr.distributed.rendezvous import meeting_time
from asr.support.errors import RunError
from asr.support.parallel import allowed_cores

_SIOCGIFADDR = 0x8915


class Neighbour(NamedTuple):
    machine: str
    cores: list[int]
    address: str | None  # Its own, on its way to the store.


def introduce(store: dist.Store, cluster: Cluster) -> list[Neighbour]:
    """Every rank, in order, once all have come."""
    url = cluster.url or ""
    host = os.environ.get("MASTER_ADDR") if url == "env://" else urlparse(url).hostname
    own = Neighbour(socket.gethostname(), allowed_cores(), host and _address_towards(host))
    store.set(f"neighbour/{cluster.rank}", json.dumps(own))
    keys = [f"neighbour/{rank}" for rank in range(cluster.size)]
    try:
        store.wait(keys, meeting_time(cluster))
    except RuntimeError:
        absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
        raise RunError(f"the ranks {absent} never came. Look at their output.") from None
    return [Neighbour(*json.loads(store.get(key))) for key in keys]


def share_of_cores(neighbours: Sequence[Neighbour], rank: int) -> float:
    """Each of a rank's cores counts for its part among the ranks that may run on it.

    srun may bind cores to each task, to each socket's tasks, or to none.
    """
    own = neighbours[rank]
    users = collections.Counter(
        core for other in neighbours if other.machine == own.machine for core in other.cores
    )
    return round(sum(1 / users[core] for core in own.cores), 6)


def choose_interface(neighbours: Sequence[Neighbour], rank: int) -> None:
    """Have gloo listen where the other ranks can reach it, unless the user has said where.

    Left alone, it takes the address of the machine's own name, which on Debian is 127.0.1.1.
    """
    address = neighbours[rank].address
    remote = [
        other.address for other in neighbours if other.address and not _is_local(other.address)
    ]
    if address and _is_local(address) and remote:  # The store is on this machine.
        address = _address_towards(remote[0])
    if address and (name := _interface_of(address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _is_local(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _address_towards(host: str) -> str | None:
    """Connecting a datagram socket only looks up the route, and sends nothing."""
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
