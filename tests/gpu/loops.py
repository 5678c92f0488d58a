"""Training loops as people write them for a GPU. The first argument names one. None knows of ftrun."""

import copy
import functools
import os
import sys

import torch
import torch.distributed as dist
from loop_fate import RANK, fate, result
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

KIND, STEPS = sys.argv[1], 24
DEVICE = torch.device("cuda", 0)


def layers(width=64):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, width)).to(DEVICE)


def batches(**options):
    return DataLoader(TensorDataset(torch.randn(64, 64)), batch_size=8, shuffle=True, pin_memory=True, **options)


def mixed_precision():
    """The scale overflows now and then, and grows again."""
    model, loader, step = layers(), batches(num_workers=2), 0
    average, noise = copy.deepcopy(model).requires_grad_(False), torch.Generator(DEVICE).manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    scaler, total = torch.amp.GradScaler(init_scale=2.0**20, growth_interval=3), torch.zeros((), device=DEVICE)
    for _ in range(STEPS // len(loader)):
        for (batch,) in loader:
            batch = batch.to(DEVICE, non_blocking=True)
            with torch.autocast("cuda", torch.float16):
                loss = (model(batch + torch.randn(64, device=DEVICE, generator=noise)) - batch).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), schedule.step()
            torch._foreach_lerp_(list(average.parameters()), [it.detach() for it in model.parameters()], 0.1)
            total += loss.detach()
            fate(step := step + 1)
    return *model.parameters(), *average.parameters(), total, scaler.get_scale()


def plain(model, optimizer=None, shape=(8, 64)):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for step in range(1, STEPS + 1):
        batch = torch.randn(shape, device=DEVICE)
        output = model(batch)
        loss = ((output[0] if type(output) is tuple else output) - batch).square().mean()
        loss.backward()
        optimizer.step(), optimizer.zero_grad()
        fate(step)
    return [getattr(weight, "_local_tensor", weight) for weight in model.parameters()]


def compiled():
    return plain(torch.compile(layers()))


def compiled_into_graphs():
    return plain(torch.compile(layers(), mode="reduce-overhead"))


def compiled_optimizer():
    optimizer = torch.optim.AdamW((model := layers()).parameters())
    optimizer.step = torch.compile(optimizer.step)
    return plain(model, optimizer)


def recurrent():
    return plain(nn.LSTM(64, 64, num_layers=2).to(DEVICE), shape=(5, 8, 64))


def recurrent_with_dropout():
    """cuDNN draws these masks from a generator of its own, which nothing can save."""
    return plain(nn.LSTM(64, 64, num_layers=2, dropout=0.3).to(DEVICE), shape=(5, 8, 64))


def start_nccl():
    os.environ |= {"NCCL_HOSTID": f"rank{RANK}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "LOCAL_RANK": "0"}
    dist.init_process_group("nccl", device_id=DEVICE)


def ddp():
    start_nccl()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(layers(), nn.SyncBatchNorm(64).to(DEVICE)))
    torch.manual_seed(RANK)
    return plain(model)


def fsdp():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    start_nccl()
    model = fully_shard(layers(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    torch.manual_seed(RANK)
    return plain(model)


def captured():
    """The whole step is one CUDA graph, after three steps to warm up."""
    model, batch = layers(), torch.zeros(8, 64, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)

    def train():
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            train()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        train()
    for step in range(1, STEPS + 1):
        batch.normal_()
        graph.replay()
        fate(step)
    return list(model.parameters())


class Prefetcher:
    """Brings the next batch to the GPU on a stream of its own, as in NVIDIA's examples."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        ready, stream = None, torch.cuda.Stream()
        on_the_side = functools.partial(torch.cuda.stream, stream)
        for (batch,) in self.loader:
            with on_the_side():
                coming = batch.to(DEVICE, non_blocking=True).mul_(2)
            if ready is not None:
                yield ready
            torch.cuda.current_stream().wait_stream(stream)
            coming.record_stream(torch.cuda.current_stream())
            ready = coming
        yield ready


def prefetched():
    model, loader, step = layers(), Prefetcher(batches()), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(STEPS // 8):
        for batch in loader:
            (model(batch) - batch).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
            fate(step := step + 1)
    return list(model.parameters())


def ahead_of_the_gpu():
    """Python runs far ahead, so a snapshot that did not wait would mix two steps."""
    model = layers(4096)
    model.register_forward_pre_hook(lambda *_: torch.cuda._sleep(10**8))
    return [weight.double().sum() for weight in plain(model, shape=(8, 4096))]


def noisy_images():
    """Its kernels add up in any order, and cuDNN may choose others after a restart."""
    torch.backends.cudnn.benchmark = True
    blocks = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(6)]
    model = nn.Sequential(*sum(blocks, ()), nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear"))
    model.to(DEVICE, memory_format=torch.channels_last).forward = torch.autocast("cuda", torch.bfloat16)(model.forward)
    return plain(model, shape=(32, 32, 64, 64))


def noisy_attention():
    """The weights themselves are bfloat16, so that an update is a few units in the last place."""
    torch.set_default_dtype(torch.bfloat16)
    blocks = (nn.TransformerEncoderLayer(256, 4, 512, batch_first=True) for _ in range(4))
    return plain(nn.Sequential(*blocks).to(DEVICE), shape=(4, 2048, 256))


torch.manual_seed(0)
result(*(it.tolist() if torch.is_tensor(it) else it for it in globals()[KIND]()))
if dist.is_initialized():
    dist.destroy_process_group()
