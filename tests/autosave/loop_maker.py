"""Makes up training scripts with loops of their own and hidden state, from a seed.

A script calls `fate(step)` once in each step, and ends by calling `result(...)` with all that it has computed.
"""

import random
import textwrap

HEAD = """
import argparse, collections, copy, functools, itertools, os, random
import numpy as np, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from loop_fate import fate, result

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
SIZE > 1 and dist.init_process_group("gloo")
torch.manual_seed(RANK), random.seed(RANK), np.random.seed(RANK)

class Points(Dataset):
    def __init__(self):
        self.rows = torch.randn(28 * SIZE, 4, generator=torch.Generator().manual_seed(1))
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        return self.rows[index] + {noise}

class Meter:
    __slots__ = ("total", "count")
    made = 0
    def __init__(self):
        self.total = self.count = 0
        Meter.made += 1
    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1

def counter():
    count = 0
    def tick():
        nonlocal count
        count += 1
        return count
    return tick

def forever(loader):
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader

def shuffled(rows):
    while True:
        order = torch.randperm(len(rows))
        for first in range(0, len(rows), 4):
            yield rows[order[first : first + 4]]

data, args = Points(), argparse.Namespace(scale=1.0)
net = nn.Sequential(nn.Linear(4, 16), {norm}, nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 4))
model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1e-4) if SIZE > 1 else net
sampler = DistributedSampler(data, SIZE, RANK)
loader = DataLoader(data, 4, {loading})
optimizer = {optimizer}
schedule = {schedule}
"""
NOISES = ["0", "0.1 * torch.randn(4)", "0.1 * random.random()", "0.1 * np.random.rand()"]
LOADING = ["sampler=sampler", "shuffle=True", "shuffle=True, generator=torch.Generator().manual_seed(RANK)"]
WORKERS = ["", "", "", ", num_workers=2", ", num_workers=2, persistent_workers=True"]
OPTIMIZERS = ["torch.optim.AdamW(model.parameters(), 0.01)", "torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)"]
SCHEDULES = ["CosineAnnealingLR(optimizer, 40)", "LambdaLR(optimizer, lambda step: 0.97**step)", "StepLR(optimizer, 5)"]
# What is set up, what each step does with it, and what it adds to the result.
HIDDEN = [
    ("average = copy.deepcopy(net)", "average[0].weight.data.lerp_(net[0].weight.data, 0.1)", "average.state_dict()"),
    ("history = []", "history.append(loss.item())", "history"),
    (
        "meter = Meter()",
        "meter = Meter() if meter.count == 5 else meter; meter.add(loss.item())",
        "meter.total, Meter.made",
    ),
    ("tick = counter()", "args.scale = 1 + tick() % 3 / 10", "tick()"),
    ("dice = np.random.default_rng(3)", "args.scale = dice.uniform(0.9, 1.1)", "dice.random()"),
    (
        "recent = collections.deque(maxlen=3)",
        "recent.append(loss.detach()); args.scale = 1 + sum(recent) / 9",
        "list(recent)",
    ),
    (
        "best = {'loss': 9.0}",
        "best.update(loss=loss.item(), weights=copy.deepcopy(net.state_dict())) if loss < best['loss'] else 0",
        "best",
    ),
    ("counts = np.zeros(3)", "counts[step % 3] += loss.item()", "counts.tolist()"),
    ("ids = itertools.count()", "args.scale = 1 + next(ids) / 99", "next(ids)"),
    ("log = open(f'log-{RANK}', 'w')", "print(step, loss.item(), file=log)", "log.close(), open(f'log-{RANK}').read()"),
    ("mix = torch.arange(9)", "mix[:] = mix[torch.randperm(9)]; args.scale = 1 + mix[0] / 99", "mix"),
    ("pass", "net[3].p = 0.3 if step == 3 else net[3].p", "net[3].p"),
    ("pass", "step == 4 and net[4].bias.register_hook(lambda it: it / 2) and 0", "0"),
    ("lines = open(__file__)", "args.scale = 1 + len(lines.readline()) / 999", "lines.readline()"),
    ("lines = iter(open(__file__))", "args.scale = 1 + len(next(lines)) / 999", "next(lines)"),
    ("cached = functools.cache(lambda _: torch.rand(()))", "args.scale = 1 + cached(step // 8) / 9", "0"),
]
STEP = """
step += 1
fate(step)
loss = (model(x) * args.scale - x.roll(1, 1)).square().mean()
{zero_first}
loss.backward()
if step % {accumulation} == 0:
    optimizer.step(), schedule.step()
    {zero_last}
{hidden}
"""
EPOCHS = "for epoch in range(4):\n    sampler.set_epoch(epoch)\n"
AFTER = "    with torch.no_grad():\n        scores.append(net.eval()(data.rows).sum().item()), net.train()\n"
LOOPS = [
    EPOCHS + "    for x in loader:\n{step:8}" + AFTER,
    EPOCHS + "    for index, x in enumerate(loader):\n{step:8}",
    EPOCHS + "    torch.save(net.state_dict(), f'{{epoch}}-{{RANK}}.pt')\n    for x in loader:\n{step:8}"
    "scores += [torch.load(f'{{epoch}}-{{RANK}}.pt') for epoch in range(4)]\n",
    EPOCHS + "    order = torch.randperm(28)\n    for some in order.split(4):\n        x = data.rows[some]\n{step:8}",
    EPOCHS + "    batches = iter(loader)\n    for _ in range(7):\n        x = next(batches)\n{step:8}" + AFTER,
    "while step < 28:\n    x = data.rows[torch.randint(28, (4,))]\n{step:4}",
    "while step < 28:\n    for x in loader:\n{step:8}        if step % 10 == 0:\n            break\n",
    "stream = forever(DataLoader(data, 4, sampler=sampler))\nfor _ in range(28):\n    x = next(stream)\n{step:4}",
    "stream = shuffled(data.rows)\nfor _, x in zip(range(28), stream):\n{step:4}",
    "for _, x in zip(range(28), itertools.cycle(loader)):\n{step:4}",
    "batches = iter(loader)\nwhile step < 28:\n    try:\n        x = next(batches)\n    except StopIteration:\n"
    "        batches = iter(loader)\n        x = next(batches)\n{step:4}",
]
STEPS = 28


class _Indented(str):
    def __format__(self, width):
        return textwrap.indent(self, " " * int(width))


def make(seed):
    dice = random.Random(seed)
    head = HEAD.format(
        noise=dice.choice(NOISES),
        norm=dice.choice(["nn.BatchNorm1d(16)", "nn.LayerNorm(16)"]),
        loading=dice.choice(LOADING) + dice.choice(WORKERS),
        optimizer=dice.choice(OPTIMIZERS),
        schedule=f"torch.optim.lr_scheduler.{dice.choice(SCHEDULES)}",
    )
    set_up, hidden, results = zip(*dice.sample(HIDDEN, 2), strict=True)
    accumulation = dice.choice([1, 1, 2, 3])
    zeroing = ["optimizer.zero_grad()", "pass"][:: 1 if accumulation == 1 and dice.random() < 0.5 else -1]
    step = STEP.format(zero_first=zeroing[0], zero_last=zeroing[1], accumulation=accumulation, hidden="\n".join(hidden))
    body = "\n".join(["step, scores = 0, []", *set_up, dice.choice(LOOPS).format(step=_Indented(step.lstrip("\n")))])
    body += f"result(net.state_dict(), scores, {', '.join(results)})\n"
    return head + (body if dice.random() < 0.4 else f"def main():\n{textwrap.indent(body, '    ')}main()\n")
