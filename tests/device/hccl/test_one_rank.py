"""What needs no second process: where a rank listens, and how its calls meet race tracking."""

import gc
import os
import socket
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch_npu  # noqa: F401

from foothill.device import races
from foothill.device.hccl import network

TIMEOUT = timedelta(seconds=60)


def listening():
    found = set()
    for link in Path("/proc/self/fd").iterdir():
        if link.is_socket():
            with socket.socket(fileno=os.dup(int(link.name))) as copy:
                if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    found.add(copy.getsockname())
    return found


@pytest.fixture
def opened(monkeypatch):
    """Makes a group of one, and gives the addresses that it listens on."""
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    before = listening()
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1, timeout=TIMEOUT)
    yield listening() - before
    dist.destroy_process_group()


def test_a_job_on_one_machine_listens_on_loopback_only(opened):
    assert {address[0] for address in opened} == {"127.0.0.1"}
    assert dist.group.WORLD._get_backend(torch.device("npu")).options._timeout == TIMEOUT


@pytest.mark.parametrize(
    ("interface", "ip", "expected"), [("", "", None), ("", "127.0.0.2", "127.0.0.2"), ("lo", "127.0.0.2", None)]
)
def test_a_job_on_two_machines_listens_where_it_says(interface, ip, expected, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface)
    monkeypatch.setenv("HCCL_IF_IP", ip)
    store = dist.HashStore()
    store.set("hccl-network/1", "another machine")
    assert network.address(store, 0, 2, TIMEOUT) == expected


def test_the_input_of_a_collective_needs_no_record_stream(opened):
    side, gathered = torch.npu.Stream(), torch.empty(4, device="npu")
    x = torch.ones(4, device="npu")
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        dist.all_gather_into_tensor(gathered, x)
    del x
    torch.zeros(4, device="npu")
    side.synchronize()
    assert gathered.tolist() == [1.0] * 4


def test_a_collective_on_a_stream_that_was_idle_is_tracked(opened):
    side = torch.npu.Stream()
    races.forget_everything()
    x = torch.ones(4).npu() * 2
    with torch.npu.stream(side), pytest.raises(RuntimeError, match="stream-race"):
        dist.all_reduce(x)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_barrier_waits_for_every_stream(opened, is_async):
    with torch.npu.stream(torch.npu.Stream()):
        x = torch.ones(4, device="npu")
    dist.barrier(async_op=True).wait() if is_async else dist.barrier()
    assert x.sum().item() == 4


def test_a_call_that_is_seen_to_be_complete_races_with_nothing(opened):
    with torch.npu.stream(torch.npu.Stream()):
        work = dist.all_reduce(x := torch.ones(4, device="npu"), async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert x.sum().item() == 4


def test_destroyed_groups_do_not_pile_up_sockets(opened):
    counts = set()
    for _ in range(5):
        group = dist.new_group()
        dist.barrier(group, async_op=True).wait()
        dist.destroy_process_group(group)
        gc.collect()
        counts.add(len(listening()))
    assert max(counts) <= min(counts) + 1
