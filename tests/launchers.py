"""Whole jobs under the real launchers. They are slow, so pytest leaves them out.

    python tests/launchers.py [JOB...]

Every job runs in a new network namespace, which needs `unshare` and `ip`. `trainer` needs transformers and accelerate.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
TRAINING = EXAMPLES / "data_parallel.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-port=29500"]

TRAINER_SCRIPT = """
import sys, torch, transformers

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2,
    attention_dropout=0.1,
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (64, 16))]
arguments = transformers.TrainingArguments(sys.argv[1], max_steps=6, save_steps=3, per_device_train_batch_size=4)
trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, train_dataset=data)
trainer.train(resume_from_checkpoint=sys.argv[2] if sys.argv[2:] else None)
device = next(trainer.model.parameters()).device
assert (str(device), torch.distributed.get_backend()) == (f"npu:{arguments.local_process_index}", "hccl")
"""


def isolated(script, **variables):
    """What a shell script prints, when its only network is a loopback interface of its own."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables}
    command = ["unshare", "--map-root-user", "--net", "sh", "-ec", f"ip link set lo up\n{script}"]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=1800).stdout


def torchrun(ranks, *arguments, master="127.0.0.1"):
    return shlex.join(map(str, [*TORCHRUN, f"--master-addr={master}", f"--nproc-per-node={ranks}", *arguments]))


def losses(output):
    found = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert found, output
    return found


def two_nodes(folder):
    """Each node has a namespace and an address of its own, and the job equals the same job on one node."""
    first, second = (torchrun(1, "--nnodes=2", f"--node-rank={node}", TRAINING, master="10.0.0.1") for node in (0, 1))
    ready = shlex.quote(str(folder / "ready"))
    other_node = f"""
        ip link add second type veth peer name first netns $PPID
        ip address add 10.0.0.2/24 dev second; ip link set second up; ip link set lo up
        echo > {ready}
        GLOO_SOCKET_IFNAME=second {second}
    """
    apart = isolated(f"""
        mkfifo {ready}
        unshare --net sh -ec {shlex.quote(other_node)} &
        read line < {ready}
        ip address add 10.0.0.1/24 dev first; ip link set first up
        GLOO_SOCKET_IFNAME=first {first}
        wait $!
    """)
    together = isolated(torchrun(2, TRAINING, "--fsdp"))
    assert all(abs(a - b) < 2e-4 for a, b in zip(losses(apart), losses(together), strict=True)), (apart, together)
    return f"DDP on two nodes has the losses of FSDP2 on one, {losses(apart)}"


def cold_cache(folder):
    """Eight ranks start with an empty cache. The launcher itself leaves the device off, so one of them builds."""
    compiler, log, script = folder / "compiler", folder / "builds", folder / "job.py"
    compiler.write_text(f'#!/bin/sh\necho >> {shlex.quote(str(log))}\nexec {os.environ.get("CXX", "c++")} "$@"\n')
    compiler.chmod(0o700)
    script.write_text(
        "import os, torch, torch_npu, torch.distributed as dist\n"
        "torch.npu.set_device(int(os.environ['LOCAL_RANK']))\n"
        "dist.init_process_group('hccl')\n"
        "dist.all_reduce(x := torch.tensor([torch.npu.current_device()]).npu())\n"
        "assert x.item() == 28\n"
    )
    isolated(torchrun(8, script), CXX=shlex.quote(str(compiler)), FOOTHILL_CACHE_DIR=str(folder / "cache"))
    assert log.read_text() == "\n"
    return "eight ranks built the glue once"


def trainer(folder):
    """A script that never names the device trains under torchrun, and resumes under accelerate."""
    from safetensors.numpy import load_file

    script, whole, resumed = folder / "job.py", folder / "whole", folder / "resumed"
    script.write_text(TRAINER_SCRIPT)
    isolated(torchrun(2, script, whole), HF_HUB_OFFLINE="1")
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    isolated(shlex.join(map(str, [*launch, script, resumed, whole / "checkpoint-3"])), HF_HUB_OFFLINE="1")
    halfway, expected, got = (
        load_file(path / "model.safetensors")
        for path in (whole / "checkpoint-3", whole / "checkpoint-6", resumed / "checkpoint-6")
    )
    assert not (resumed / "checkpoint-3").exists()
    assert all((got[name] == weight).all() and (halfway[name] != weight).any() for name, weight in expected.items())
    return "the resumed run ends on the same bits"


def sequence_parallel(folder):
    output = isolated(torchrun(2, EXAMPLES / "sequence_parallel.py"))
    assert float(output.split()[-1]) < 0.05, output
    return output.strip()


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (two_nodes, cold_cache, trainer, sequence_parallel)}
    for name in sys.argv[1:] or jobs:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {jobs[name](Path(folder))}", flush=True)
