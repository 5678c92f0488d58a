"""Which environment variables are settings of a training, so that another value makes another run."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

# As code or a config file names one: "LR", $LR, ${LR} or ${oc.env:LR}.
_NAMED = re.compile(rb"""["'$:{]([A-Za-z_]\w*)""")
_ARRAY_INDEX = "ARRAY_TASK_ID|ARRAY_INDEX|ARRAYID|JOBINDEX"  # which does tell the runs of a sweep apart
# To take a setting for one of these would resume the wrong run. So each is a whole name, or its owner's prefix.
_NOT_SETTINGS = (
    # Launchers and schedulers set these anew for each job.
    rf"(SLURM|SLURMD|PBS|LSB|OMPI|PMIX?|PET|TORCHELASTIC|_?FTRUN|MASTER|KUBERNETES|SSH|XDG)_(?!{_ARRAY_INDEX}).*",
    r"((LOCAL|GROUP|ROLE|NODE|GLOBAL)_)?(RANK|WORLD_SIZE)|(NODE|POD)_NAME|TERM|_",
    r"(.*_)?(HOST(NAME)?|IP|ADDR|PORT|JOB_ID)",
    # These say where things are, or how the ranks talk and log.
    r"(NCCL|TORCH_NCCL|TORCH_DISTRIBUTED|TORCH_FR|GLOO|OMP|WANDB|MLFLOW)_.*|(CUDA|HIP|ROCR)_VISIBLE_DEVICES",
    r"(PYTHON|LD_LIBRARY_)?PATH|(OLD)?PWD|TMP(DIR)?|(TE?MP|.*CACHE)_DIR|(HF|TORCH)_HOME",
    # Credentials are renewed now and then.
    r"(.*_)?(API_KEY|ACCESS_KEY(_ID)?|SECRET(_KEY)?|PASSWORD|(HF|HUB|API|ACCESS|AUTH|SESSION|GITHUB)_TOKEN)",
)


def settings_among(variables: Mapping[str, str], texts: Iterable[bytes]) -> dict[str, str]:
    """Those that the user's own files name. A path may hold the job's number, which the next job does not share."""
    named = {name.decode() for text in texts for name in _NAMED.findall(text)} & variables.keys()
    settings = {name: variables[name] for name in sorted(named) if not re.fullmatch("|".join(_NOT_SETTINGS), name)}
    job = variables.get("SLURM_JOB_ID", "")
    return {name: value.replace(job, "") if "/" in value else value for name, value in settings.items()}
