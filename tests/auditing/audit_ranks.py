"""Two gloo ranks on loopback: `python audit_ranks.py FOLDER`. They fork once all is imported."""

import contextlib
import datetime
import json
import os
import sys
from pathlib import Path

import torch
import torch._dynamo  # an optimizer loads it
import torch.distributed as dist
from audit_support import NAMED, meddling, move
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import truestep


def run(optimizer, loss, clear=None, before=lambda: None, **options):
    with truestep.audit(optimizer, cases=folder, **options) as audit:
        for _ in range(2):
            (clear or optimizer.zero_grad)()
            loss().backward()
            before()
            optimizer.step()
    merged = audit.gather()
    return {"own": str(audit.report), "text": str(merged), **merged.as_dict()}


def replicated(build, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    parallel, inputs = torch.nn.parallel.DistributedDataParallel(model), torch.randn(4, 3) + rank
    return run(build(model), lambda: parallel(inputs).square().sum(), model=model, **options)


def sharded():
    mesh = init_device_mesh("cpu", (2,))
    whole = torch.linspace(1, 2, 10).reshape(5, 2)
    p = torch.nn.Parameter(distribute_tensor(whole, mesh, [Shard(0)]))
    return run(torch.optim.AdamW([p]), lambda: (p * p).sum())


def network(seed=0):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def train(model, optimizer, call=None, **options):
    def loss():
        inputs = torch.randn(4, 3) + rank
        (call or model)(inputs).square().sum().backward()  # a first micro-batch
        return (call or model)(inputs * 2).square().sum()

    return run(optimizer, loss, model=model, **options)


def with_ddp(syncs=True, clears=True, **options):
    model, optimizer = network()
    parallel = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    with contextlib.nullcontext() if syncs else parallel.no_sync():
        clear = (lambda: optimizer.zero_grad(set_to_none=False)) if clears else int
        return train(model, optimizer, parallel, clear=clear, **options)


def with_fsdp(clears=True):
    model, _ = network()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    clear = (lambda: optimizer.zero_grad(set_to_none=False)) if clears else int
    return train(model, optimizer, clear=clear)


def by_hand(seed, averages, **options):
    model, optimizer = network(seed)

    def average():
        for each in model.parameters() if averages else ():
            dist.all_reduce(each.grad)

    return train(model, optimizer, before=average, **options)


def replicated_dtensor(drift):
    mesh = init_device_mesh("cpu", (2,))
    p = torch.nn.Parameter(distribute_tensor(torch.linspace(1, 2, 4), mesh, [Replicate()]))
    return run(torch.optim.SGD([p], lr=0.1 + drift * rank), lambda: (p * p).sum())


def zero(model):
    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.1)


def faulty(model):
    return meddling(
        model.parameters(), lambda step: move(model.bias, 1, 10**4 * rank * (step == 2))
    )


if __name__ == "__main__":
    folder, child = Path(sys.argv[1]), os.fork()
    rank = int(not child)
    store, timeout = dist.FileStore(str(folder / "store"), 2), datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    reports = {
        "ddp": replicated(lambda model: torch.optim.AdamW(model.parameters())),
        "zero": replicated(zero),
        "dtensor": sharded(),
        "faulty": replicated(faulty, rule="adamw", names=NAMED),
        "bucket views": with_ddp(),
        "ddp uncleared": with_ddp(clears=False),
        "unsynchronised": with_ddp(syncs=False),
        "meant to differ": with_ddp(syncs=False, ignore="replicas"),
        "fsdp": with_fsdp(),
        "fsdp uncleared": with_fsdp(clears=False),
        "never broadcast": by_hand(rank, averages=True),
        "by hand": by_hand(0, averages=True),
        "by hand, uncleared": by_hand(0, averages=True, clear=int),
        "unrelated": by_hand(rank, averages=False),
        "replicated dtensor": replicated_dtensor(0),
        "drifting dtensor": replicated_dtensor(1e-3),
    }
    (folder / f"{rank}.json").write_text(json.dumps(reports))
    dist.destroy_process_group()
    os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
