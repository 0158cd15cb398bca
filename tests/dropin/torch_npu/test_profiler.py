import csv
import json

import pytest
import torch
import torch_npu

from foothill.device.profiling import device_work


def work():
    torch.ones(4, 4).cumprod(0)
    return torch.ones(4, 4, device="npu").cumsum(0)


def test_autograd_profiler_gives_device_times():
    with torch.autograd.profiler.profile(use_device="npu") as profile:
        work()
    events = {event.key: event for event in profile.key_averages()}
    assert events["aten::cumsum"].device_time_total > 0
    assert "Self NPU" in profile.key_averages().table()


def test_torch_profiler_tells_device_work_from_the_hosts():
    with torch.profiler.profile() as profile:
        work()
    kernels = [event.name for event in device_work(profile.events())]
    assert "torch:aten::cumsum" in kernels and not any("cumprod" in name for name in kernels)


def test_each_scheduled_cycle_writes_the_cards_files(tmp_path):
    profiler = torch_npu.profiler
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=1, active=1, warmup=1, repeat=2),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path), worker_name="rank0"),
        experimental_config=profiler._ExperimentalConfig(mstx=True),
        record_shapes=True,
    ) as profile:
        for _ in range(7):
            with torch.npu.mstx.mstx_range('a "step"'):
                work()
            profile.step()
    folders = sorted(tmp_path.glob("rank0_*_ascend_pt/ASCEND_PROFILER_OUTPUT"))
    for folder, step in zip(folders, (2, 5), strict=True):
        trace = json.loads((folder / "trace_view.json").read_text())["traceEvents"]
        names = {event["name"] for event in trace if event["ph"] == "X"}
        assert {f"ProfilerStep#{step}", "aten::cumsum"} <= names and any("step" in name for name in names)
        rows = list(csv.DictReader((folder / "kernel_details.csv").read_text().splitlines()))
        [row] = [row for row in rows if "cum" in row["Name"]]
        assert (row["Type"], row["Input Shapes"].rstrip(";")) == ("aten::cumsum", "4,4")
        operators = {
            row["Name"]: row for row in csv.DictReader((folder / "operator_details.csv").read_text().splitlines())
        }
        assert float(operators["aten::cumprod"]["Device Total Duration(us)"]) == 0
        assert operators["aten::cumsum"]["Device Total Duration(us)"] == row["Duration(us)"]


def test_counters_that_need_a_card_warn():
    with pytest.warns(UserWarning, match="l2_cache has no effect"):
        torch_npu.profiler._ExperimentalConfig(l2_cache=True)


def test_ranges_nest_by_domain():
    mstx = torch.npu.mstx
    assert [mstx.range_push("a"), mstx.range_push("b"), mstx.range_push("c", domain="other")] == [0, 1, 0]
    assert [mstx.range_pop("other"), mstx.range_pop(), mstx.range_pop(), mstx.range_pop()] == [0, 1, 0, -1]
