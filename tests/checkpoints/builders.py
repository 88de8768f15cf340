"""Small checkpoints in the real file formats, made without torch. test_frameworks.py has the frameworks' own."""

import io
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace


class FloatStorage:
    """Stands in for a tensor."""


def torch_bytes(state=None, tensors=2, written=None, protocol=2):
    keys = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, FloatStorage):
                return ("storage", FloatStorage, str(keys.setdefault(value, len(keys))), "cpu", 16)

    pickled, archive = io.BytesIO(), io.BytesIO()
    Pickler(pickled, protocol).dump({"model": [FloatStorage() for _ in range(tensors)], **(state or {})})
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr(zipfile.ZipInfo("archive/data.pkl"), pickled.getvalue())
        for key in range(tensors if written is None else written):
            members.writestr(zipfile.ZipInfo(f"archive/data/{key}"), b"\1" * 64)
        members.writestr(zipfile.ZipInfo("archive/version"), "3\n")
    return archive.getvalue()


def safetensors_bytes():
    header = json.dumps({"w": {"dtype": "F32", "shape": [16], "data_offsets": [0, 64]}}).encode()
    return len(header).to_bytes(8, "little") + header + b"\1" * 64


def dcp_files(ranks=2):
    shards = [f"__{rank}_0.distcp" for rank in range(ranks)]
    entries = [SimpleNamespace(relative_path=shard, offset=offset, length=50) for shard in shards for offset in (0, 50)]
    return dict.fromkeys(shards, b"\1" * 100) | {".metadata": pickle.dumps(entries)}


def write(folder, files):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def trainer(output, step, without=(), ranks=None):
    files = {"config.json": "{}", "model.safetensors": safetensors_bytes()}
    files["training_args.bin"] = torch_bytes({"num_processes": ranks})
    random_states = [f"rng_state_{rank}.pth" for rank in range(ranks)] if ranks else ["rng_state.pth"]
    files |= dict.fromkeys(["optimizer.pt", "scheduler.pt", *random_states], torch_bytes())
    files["trainer_state.json"] = json.dumps({"global_step": step})
    return write(output / f"checkpoint-{step}", {name: data for name, data in files.items() if name not in without})


def torn_trainer(output, step):
    return trainer(output, step, without=["trainer_state.json"])


def deepspeed(output, step, ranks=2, written=2):
    state = {"param_shapes": [], "global_steps": step, "dp_world_size": ranks, "mp_world_size": 1}
    files = {f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt": torch_bytes() for rank in range(written)}
    return write(output / f"global_step{step}", files | {"mp_rank_00_model_states.pt": torch_bytes(state)})


def lightning_bytes(step):
    return torch_bytes({"global_step": step, "pytorch-lightning_version": "2.6.6", "optimizer_states": []})


def cut(path, keep=0.5):
    os.truncate(path, int(path.stat().st_size * keep))


def fuzz(folders, rounds):
    """For each folder, how often each verdict came."""
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), str(rounds), *folders]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def set_times(path, when):
    for each in [path, *path.rglob("*")]:
        os.utime(each, (when, when))


def contents(folder):
    """Everything under a folder but stallwatch's own records."""
    return {
        str(path.relative_to(folder)): os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
        for path in folder.rglob("*")
        if ".stallwatch-aside" not in path.parts
    }
