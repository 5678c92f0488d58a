"""The private parts of torch that ftrun uses, and what it cannot do where one is missing.

A part is named as `module:path`. After `#` comes an attribute of instances, which that function must speak of. Code
elsewhere touches a private part only through `find`, or after `lacks` has said that its feature has all of its parts.
Run as a program, this prints what the installed torch lacks.
"""

from __future__ import annotations

import functools
import importlib
import json
import sys
from typing import Any

_C10D, _NATIVE = "torch.distributed.distributed_c10d", "torch._C._distributed_c10d"
_LOADER = "torch.utils.data.dataloader:_BaseDataLoaderIter"

WORLD = f"{_C10D}:_world"
RECORD, NCCL_RECORD = f"{_NATIVE}:_dump_fr_trace", f"{_NATIVE}:_dump_nccl_trace"  # each also with `_json`
ATTACH_RECORDER = f"{_C10D}:_maybe_attach_flight_recorder"  # only with the newer NCCL back end
CREATE_STORE = "torch.distributed.rendezvous:_create_c10d_store"
OPEN_FILE, OPEN_ZIP = "torch.serialization:_open_file_like", "torch.serialization:_open_zipfile_writer"

HANGS = "tell which rank the others are waiting for"
RECORDS = "tell in which collective a rank waits on the CPU"
STORE = "lead a tcp:// address to the ranks' store, or let warm ranks wait for cold ones"
SAVES = "see what torch.save writes and torch.load reads"
SNAPSHOTS = "take snapshots under --autosave"
ROUNDING = "make a resume with three ranks or more round as the first run did"
TIMEOUTS = "give its own collectives the script's timeout"
NAN = "notice weights that turn to NaN"
CHECKPOINTER = "offer the Checkpointer"
SHARDS = "take snapshots of weights that FSDP2 has sharded, or notice NaN in them"

PARTS = {
    WORLD: HANGS,
    f"{_NATIVE}:ProcessGroup._get_sequence_number_for_group": HANGS,
    f"{RECORD}_json": RECORDS,
    CREATE_STORE: STORE,
    OPEN_FILE: SAVES,
    OPEN_ZIP: SAVES,
    "torch:_foreach_norm": NAN,
    f"{_LOADER}._next_index#_sampler_iter": SNAPSHOTS,
    f"{_LOADER}.__init__#_collate_fn": SNAPSHOTS,
    "torch.utils.data.dataloader:DataLoader.__iter__#_iterator": SNAPSHOTS,
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter": SNAPSHOTS,
    "torch.utils.data.dataloader:_SingleProcessDataLoaderIter": SNAPSHOTS,
    "torch.utils.data.dataloader:_DatasetKind.create_fetcher": SNAPSHOTS,
    f"{_C10D}:_get_default_store": SNAPSHOTS,
    "torch:Tensor._version": SNAPSHOTS,
    "torch:_foreach_copy_": SNAPSHOTS,
    f"{_LOADER}.__init__#_dataset": SNAPSHOTS,
    f"{_LOADER}.__init__#_base_seed": SNAPSHOTS,
    f"{_LOADER}.__init__#_persistent_workers": SNAPSHOTS,
    "torch.utils.data._utils.worker:_worker_loop": SNAPSHOTS,
    f"{_LOADER}.__init__#_index_sampler": SNAPSHOTS,
    f"{_LOADER}.__init__#_dataset_kind": SNAPSHOTS,
    "torch.utils.data.dataloader:DataLoader._auto_collation": SNAPSHOTS,
    "torch:Tensor._backward_hooks": SNAPSHOTS,
    "torch.storage:TypedStorage._size": SNAPSHOTS,
    "torch.storage:TypedStorage.__init__#_untyped_storage": SNAPSHOTS,
    "torch.nn.modules.module:Module.__getattr__#_modules": SNAPSHOTS,
    "torch._utils:_rebuild_tensor_v3": SNAPSHOTS,
    "torch.storage:TypedStorage._pickle_storage_type": SNAPSHOTS,
    "torch.nn.modules.module:Module.__getattr__#_parameters": SNAPSHOTS,
    "torch.nn.modules.module:Module.__getattr__#_buffers": SNAPSHOTS,
    f"{_NATIVE}:Reducer.prepare_for_backward": ROUNDING,
    "torch.nn.parallel.distributed:DistributedDataParallel._pre_forward#_has_rebuilt_buckets": ROUNDING,
    "torch.nn.parallel.distributed:DistributedDataParallel.register_comm_hook#_comm_hooks": ROUNDING,
    f"{_NATIVE}:ProcessGroup._get_backend": TIMEOUTS,
    f"{_NATIVE}:ProcessGroup._device_types": TIMEOUTS,
    "torch.distributed.checkpoint.filesystem:_StorageInfo": CHECKPOINTER,
    f"{_LOADER}.__init__#_num_yielded": CHECKPOINTER,
    "torch.nn.modules.module:Module.state_dict#_metadata": CHECKPOINTER,
    "torch._dynamo.eval_frame:OptimizedModule.__init__#_orig_mod": CHECKPOINTER,
    "torch.distributed.tensor:DTensor._local_tensor": SHARDS,
}


def find(part: str) -> Any:
    """None if it is missing, or if the script has not imported its module."""
    module, _, path = part.partition(":")
    path, _, attribute = path.partition("#")
    found = functools.reduce(lambda holder, name: getattr(holder, name, None), path.split("."), sys.modules.get(module))
    return found if not attribute or _speaks_of(found, attribute) else None


def _speaks_of(function: Any, attribute: str) -> bool:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = getattr(function, "__code__", None)
    return code is not None and attribute in (*code.co_names, *code.co_consts)


def lacks(feature: str) -> bool:
    """It imports what the feature needs."""
    parts = [part for part, needed_for in PARTS.items() if needed_for == feature]
    try:
        for part in parts:
            importlib.import_module(part.partition(":")[0].replace(_NATIVE, _C10D))
    except ImportError:
        return True
    return any(find(part) is None for part in parts)


def lost_so_far() -> list[str]:
    """Of what ftrun does for every job, and as far as the script's imports show. Ask only once they are over."""
    watched = (part for part, feature in PARTS.items() if feature in (HANGS, STORE, SAVES, NAN))
    return sorted({PARTS[part] for part in watched if part.partition(":")[0] in sys.modules and find(part) is None})


if __name__ == "__main__":
    version = importlib.import_module("torch").__version__
    print(json.dumps([version, [feature for feature in dict.fromkeys(PARTS.values()) if lacks(feature)]]))
