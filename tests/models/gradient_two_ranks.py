"""Two gloo ranks on loopback: `python gradient_two_ranks.py FOLDER`. They fork after importing."""

import datetime
import json
import os
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # a dispatch mode loads it
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F

import truestep
import truestep.models.gradient_torch

STEPS = {}


def step(function):
    STEPS[function.__name__] = function


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 15), nn.Tanh(), nn.Linear(15, 3))
    return model, (torch.randn(8, 6), torch.randint(3, (8,)))


def loss(output, target):
    return F.cross_entropy(output.float(), target)


def replicated(
    is_synced=True,
    own=lambda x: x.chunk(2)[rank],
    change=lambda batch: None,
    around=lambda model: model,
):
    model, batch = network()
    change(batch)
    model = nn.parallel.DistributedDataParallel(model)
    for _ in range(2):  # a check must not disturb the next step
        model.zero_grad()
        for at, (x, y) in enumerate(zip(*(own(each).chunk(2) for each in batch), strict=True)):
            with nullcontext() if at and is_synced else model.no_sync():
                (loss(model(x), y) / 2).backward()
        report = truestep.check_gradients(around(model), batch, loss)
    return report


def sharded(max_norm=None, **policy):
    model, batch = network()
    for each in (model[0], model):
        fully_shard(each, mp_policy=MixedPrecisionPolicy(**policy))
    parameters = list(model.parameters())
    for _ in range(2):
        model.zero_grad()
        loss(model(batch[0].chunk(2)[rank]), batch[1].chunk(2)[rank]).backward()
        with torch.no_grad():
            model(batch[0])
        if max_norm:
            nn.utils.clip_grad_norm_(parameters, max_norm)
        report = truestep.check_gradients(model, batch, loss, max_norm)
    return report


STEPS |= {
    "ddp": replicated,
    "ddp_inside": lambda: replicated(around=nn.Sequential),
    "unsynced": lambda: replicated(False),
    "unsynced_in_turns": lambda: replicated(False, lambda x: x[rank::2]),
    "mean_of_means": lambda: replicated(change=lambda batch: batch[1][:4:2].fill_(-100)),
    "fsdp": sharded,
    "fsdp_clipped": lambda: sharded(0.1),
    "fsdp_bfloat16": lambda: sharded(param_dtype=torch.bfloat16),
}


@step
def shard_norm():
    model, x = nn.Linear(1, 2, bias=False), torch.ones(2, 1)
    fully_shard(model)

    def loss(output):
        return (output * torch.tensor([3.0, 4.0])).sum(1).mean()

    loss(model(x[:1])).backward()
    own = model.weight.grad.to_local()
    own /= own.norm()
    return truestep.check_gradients(model, x, loss, max_norm=1)


@step
def divided_twice():
    model, x = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False)), torch.ones(2, 1)
    (model(x[:1]).mean() / 2).backward()
    return truestep.check_gradients(model, x, lambda output: output.mean())


@step
def one_bad_shard():
    model, batch = network()
    fully_shard(model)
    loss(model(batch[0]), batch[1]).backward()
    model[0].weight.grad.to_local()[0, 0] += rank * 1e-3
    return truestep.check_gradients(model, batch, loss)


@step
def own_batches():
    model, batch = network()
    return truestep.check_gradients(model, [each.chunk(2)[rank] for each in batch], loss)


@step
def one_rank_raises():
    model, batch = network()
    return truestep.check_gradients(model, batch, (lambda x, y: 1 / 0) if rank else loss)


class Steep(nn.Tanh):
    def forward(self, x):
        if (y := x.tanh()).requires_grad:
            y.register_hook(lambda gradient: gradient * (1 + rank / 100))
        return y


def modules(spread):
    model, batch = network()
    model[1] = Steep()
    model = spread(model)
    report = truestep.check_model(model, [x.chunk(2)[rank] for x in batch], loss, cases=None)
    loss(model(batch[0]), batch[1]).backward()  # a check must not disturb the next step
    return report


def in_shards(model):
    fully_shard(model[0])
    return fully_shard(model)


for name, spread in {"ddp": nn.parallel.DistributedDataParallel, "fsdp": in_shards}.items():
    STEPS[f"modules_{name}"] = partial(modules, spread)


def outcome(run):
    try:
        report = run()
    except truestep.UsageError as error:
        return {"verdict": "refused", "text": str(error)}
    return {"text": str(report), **report.as_dict()}


if __name__ == "__main__":
    folder, child = Path(sys.argv[1]), os.fork()
    rank = int(not child)
    torch.set_num_threads(1)
    store, timeout = dist.FileStore(str(folder / "store"), 2), datetime.timedelta(seconds=100)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    (folder / f"{rank}.json").write_text(json.dumps({x: outcome(run) for x, run in STEPS.items()}))
    dist.destroy_process_group()
    os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
