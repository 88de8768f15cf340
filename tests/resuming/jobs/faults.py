"""What the two training scripts share: a fault that comes once, and a record of each training."""

import hashlib
import json
import os
import time
from pathlib import Path


def fault(training, step):
    """FAULT=TRAINING:STEP:hang or :die."""
    time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
    where, _, how = os.environ.get("FAULT", "").rpartition(":")
    if where == f"{training}:{step}" and not Path("faulted").exists():
        Path("faulted").touch()
        if how == "die":
            os._exit(1)
        time.sleep(3600)


def record(training, first_step, model):
    weights = hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()
    with open("trainings.jsonl", "a") as file:
        print(json.dumps({"training": training, "first_step": first_step, "weights": weights}), file=file)
