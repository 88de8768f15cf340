"""Makes a shared-memory segment, and with a second argument, keeps it mapped until that file appears."""

import mmap
import os
import sys
import time

descriptor = os.open(f"/dev/shm/{sys.argv[1]}", os.O_CREAT | os.O_RDWR, 0o666)
os.ftruncate(descriptor, 4096)
segment = mmap.mmap(descriptor, 4096)
print("mapped", flush=True)
while sys.argv[2:] and not os.path.exists(sys.argv[2]):
    time.sleep(0.1)
