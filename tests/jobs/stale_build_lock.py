"""A build killed half way leaves `lock` behind; every later load waits on it for ever.

The first run plants the lock the honest way (it starts a real build and SIGKILLs
it), then loads the extension and hangs. Remove the lock, run again, and it finishes.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from common import first_time

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--cpu-adam", action="store_true", help="build DeepSpeed's optimizer instead")
parser.add_argument("--build-only", action="store_true")
args = parser.parse_args()
cache = Path(os.environ.setdefault("TORCH_EXTENSIONS_DIR", os.path.abspath(f"{args.out}/torch_extensions")))


def load():
    if args.cpu_adam:
        from deepspeed.ops.op_builder import CPUAdamBuilder

        CPUAdamBuilder().load()
    else:
        from torch.utils.cpp_extension import load_inline

        # Costly constant evaluation keeps the compiler busy for a second or two.
        source = """
        constexpr long burn(int n) { long s = 0; for (int i = 0; i < 200000; i++) s += i ^ n; return s; }
        static_assert(burn(1) && burn(2) && burn(3) && burn(4), "");
        """
        load_inline("tiny_op", source, is_python_module=False, no_implicit_headers=True)


if not args.build_only and first_time(args.out):
    builder = subprocess.Popen([sys.executable, *sys.argv, "--build-only"], start_new_session=True)
    while not any((lock.parent / "build.ninja").exists() for lock in cache.rglob("lock")):
        if builder.poll() is not None:
            sys.exit("the build ended before it could be killed")
        time.sleep(0.005)
    os.killpg(builder.pid, signal.SIGKILL)
    builder.wait()
    print("killed a build; left behind:", *cache.rglob("lock"), flush=True)

print("loading extension", flush=True)
load()
print("finished", flush=True)
