"""Which environment variables are settings of a training, so that another value makes another run."""

from __future__ import annotations

import hashlib
import os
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
# The name alone does not tell SLACK_TOKEN from EOS_TOKEN, or DB_PASS from SECOND_PASS.
_MAY_BE_SECRET = re.compile(r"(?i)TOKEN|KEY|SECRET|PASS|PWD|CREDENTIAL|AUTH|WEBHOOK")
# Only the last word counts, since TOKENIZED_DATA or KEYPOINTS_DIR may hold a hash too.
_NAMES_A_TOKEN = re.compile(r"(?i)(.*_)?((API)?(TOKEN|KEY)|SECRET|PASS(WD)?|PWD|CREDENTIALS?|AUTH|WEBHOOK(_URL)?)")
# A token that a machine has made has a long run of letters and digits, with a digit or with both cases in it.
_RANDOM_RUN = re.compile(r"(?=[a-zA-Z]*\d|[A-Z]*[a-z]+[A-Z]+[a-z]+[A-Z]+[a-z]+[A-Z])[a-zA-Z\d]{16}")
_PASSWORD_IN_URL = re.compile(r"(?<=://)(?:[^/@:\s]*:[^/@\s]*|(?<=https://)[^/@\s]*)@")  # not abfss://container@


def settings_among(variables: Mapping[str, str], texts: Iterable[bytes]) -> dict[str, str]:
    """Those that the user's own files name, with values that two jobs of one run share and that hold no secret."""
    named = {name.decode() for text in texts for name in _NAMED.findall(text)} & variables.keys()
    job, settings = variables.get("SLURM_JOB_ID", ""), {}
    for name in sorted(named):
        value = _PASSWORD_IN_URL.sub("", variables[name])
        value = value.replace(job, "") if "/" in value else value  # a path may hold the job's number
        may_be_secret = _MAY_BE_SECRET.search(name)
        is_token = _NAMES_A_TOKEN.fullmatch(name) and _RANDOM_RUN.search(value)
        if not (re.fullmatch("|".join(_NOT_SETTINGS), name) or is_token):
            settings[name] = _slow_to_guess(name, value) if may_be_secret else value
    return settings


def _slow_to_guess(name: str, value: str) -> str:
    """For what may be a short password, since a digest of each setting is stored with the autosaves."""
    return hashlib.scrypt(os.fsencode(value), salt=f"ftrun {name}".encode(), n=1 << 14, r=8, p=1).hex()
