"""The watch for NaN on a real GPU."""

import re

import pytest

TRAINING = """
    import torch
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 64).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(init_scale=2.0**40, growth_interval=5, enabled=sys.argv[1] == "scaled")
    for step in range(1, 201):
        with torch.autocast("cuda", torch.float16):
            loss = model(torch.randn(8, 64, device="cuda")).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss * (float("nan") if step >= int(sys.argv[2]) else 1)).backward()
        scaler.step(optimizer), scaler.update()
"""


@pytest.mark.parametrize("kind", ["scaled", "plain"])
def test_nan_is_told_with_the_step_where_it_began(job, kind):
    assert re.search(r"NaN.* step 100\b", job.run("--no-standby", job.script(TRAINING), kind, 100).output)


def test_overflows_under_a_scaler_are_no_alarm(job):
    assert "NaN" not in job.run("--no-standby", job.script(TRAINING), "scaled", 1000).output
