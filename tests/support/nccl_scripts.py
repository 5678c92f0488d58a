"""Scripts for ranks on the fake machine."""

import textwrap

HEAD = """
import ctypes, datetime, torch, torch.distributed as dist
driver, device = ctypes.CDLL("libcuda.so.1"), torch.device("cuda", RANK)
torch.cuda.set_device(device)
os.environ["LOCAL_RANK"] = str(RANK)
dist.init_process_group("nccl", {options})
x = torch.ones(4).to(device)

def steps(count, group=None):
    for _ in range(count):
        dist.all_reduce(x, group=group)
        torch.cuda.synchronize()
        time.sleep(0.03)

def kernel(seconds):
    driver.fake_kernel(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), ctypes.c_double(seconds))

def exchange(group=None):
    '''Between ranks 2n and 2n+1, as pipelines do.'''
    for operation in (dist.irecv, dist.isend) if RANK % 2 else (dist.isend, dist.irecv):
        for work in dist.batch_isend_irecv([dist.P2POp(operation, x, RANK ^ 1, group)]):
            work.wait()
    torch.cuda.synchronize()
"""


def on_nccl(job, body, options="", name="job.py"):
    """`options` are init_process_group's. Each rank takes the GPU of its global rank, as all nodes share a machine."""
    return job.script(HEAD.format(options=options) + textwrap.dedent(body), name)


def summary(node):
    return node.output.partition("ftrun: the job failed")[2]
