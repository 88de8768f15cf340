"""What resets the stall clock, and what must not."""

import pytest

from tests.progress.logs import bar, read, reader_after

TRAINED = "".join(f"step {step}/100 loss 2.{step}\n" for step in range(1, 11))

HEALTHY = {
    "steps": lambda n: f"step {10 + n}/100 loss 1.5\n",
    "evaluation lines": lambda n: f"Evaluating iter {n}/20\n",
    "evaluation bar": lambda n: bar(n, 40, "Validation"),
    "unlabelled bar": lambda n: bar(n, 40),
    "save": lambda n: bar(n, 40, "Writing model shards"),
    "load": lambda n: bar(n, 40, "Loading checkpoint shards"),
    "download": lambda n: f"\rmodel.safetensors:  11%|█   | 1.{n:02}G/4.98G [00:05<00:44, 100MB/s]",
    "download with no total": lambda n: f"\rDownloading data: {n}.5MB [00:05, 100MB/s]",
    "tokenising": lambda n: f"\rMap (num_proc=16):  15%|█▍ | {n}000/81000 [00:24<02:18, 500.00 examples/s]",
    "examples with no total": lambda n: f"\rGenerating train split: {n}000 examples [00:01, 500.00 examples/s]",
    "ninja": lambda n: f"[{n}/30] c++ -MMD -MF op{n}.o.d -O3 -c /src/op{n}.cpp -o op{n}.o\n",
    "upload": lambda n: f"wandb: - {n}.310 MB of 44.210 MB uploaded (0.000 MB deduped)\r",
    "bytes": lambda n: f"Downloaded {n * 100} MB\n",
    "documents": lambda n: f"Tokenized {n * 1000} documents\n",
    "files": lambda n: f"Copying file {n} of 30\n",
    "percent": lambda n: f"Downloading weights: {n * 3}%\n",
    "percent bar": lambda n: f"\rtrain.tar   {n}%[=======>            ] 412.10M  88.1MB/s    eta 7s",
    "fast-forward": lambda n: f"Skipping batch {n * 100}/4000\n",
    "epochs": lambda n: f"Epoch {n} finished\n",
    "Trainer with no bar": lambda n: f"{{'loss': 1.{n}1, 'learning_rate': 1e-05, 'epoch': 0.01}}\n",
    "losses within an epoch": lambda n: f"epoch 3 loss 0.{n}1\n",
    "a name of the user's own": lambda n: f"seen={n * 64} loss=0.{n}1\n",
    "episodes": lambda n: f"Episode {n}\tLast reward: 21.00\tAverage reward: 19.2\n",
    "a step beside a wait time": lambda n: f"step {10 + n} wait 0.01s retries 0 loss 1.2\n",
}

HUNG = {
    "retries": lambda n: f"Retrying in 5sec [{n}/20]\n",
    "attempts": lambda n: f"Download failed (attempt {n} of 50)\n",
    "retried step": lambda n: f"retry {n}: step 10 loss 2.10\n",
    "retried download": lambda n: f"Downloading shard 3/9, try {n}\n",
    "urllib3": lambda n: f"Retrying (Retry(total={50 - n}, connect=None)) after connection broken by 'X': /a/{n}\n",
    "seconds": lambda n: f"waiting... {n * 30}s\n",
    "seconds of a limit": lambda n: f"Loading dataset ({n * 30}/600 s)\n",
    "elapsed": lambda n: f"elapsed: {n * 30}\n",
    "timestamps": lambda n: f"2025/03/{n + 10} 10:{n + 10}:00 INFO ok\n03/{n + 10} 10:21:33 ok\n",
    "redraw": lambda n: f"\r 10%|█  | 10/100 [{n + 10}:00<30:00, {n}.00s/it, loss=2.1]",
    "a bar of seconds": lambda n: f"\rCooling down: 10%|█  | {n}/100 [00:{n + 10}<01:00, 1.00s/s]",
    "a bar that waits": lambda n: bar(n, 600, "Waiting for the server"),
    "heartbeat": lambda n: f"heartbeat {n}\n[heartbeat] iteration {n}\n",
    "logger": lambda n: f"logger: flushed batch {n}\n[logger] uploaded {n * 10} records\n",
    "monitor": lambda n: f"[monitor] step {n} gpu=100% mem={n}000/81920\n",
    "memory": lambda n: f"GPU memory: {n}00/81920 MiB\nRSS {n} GB\n",
    "metrics thread": lambda n: f"metrics sent: {n}\nsystem stats sample {n}: cpu 0.1\n",
    "an uploader of logs": lambda n: f"Sent batch {n}\nUploading metrics batch {n}\nlogs: wrote {n}0 lines\n",
    "a poll": lambda n: f"iteration {n}: no data yet\nChecking for the file ({n}/100)\n",
    "the same step": lambda n: f"[10:{n + 10}:00] step 10/100 loss 2.10 ({n * 30}s ago)\n",
    "two ranks": lambda n: f"step {10 - n % 2}/100 loss 2.1\n",
    "two ranks far apart": lambda n: f"step {10 if n % 2 else 1}/100 loss 2.1\n",
    "three ranks": lambda n: f"step {10 - (2 - n % 3)}/100 loss 2.1\n",
    "eight named ranks": lambda n: "".join(f"[rank{rank}] step {3 + rank}/100\n" for rank in range(8)),
    "two bars": lambda n: bar(10 - n % 2, 100),
    "settings": lambda n: f"max_steps: {n}000\nwarmup_steps={n}\nsave_steps {n}\n",
    "barrier": lambda n: f"Waiting in store based barrier, key: {n} (world_size=16, worker_count={n})\n",
    "NCCL": lambda n: f"gpu1:41:52 [0] NCCL INFO Channel {n:02}/32 :    0   1\n",
    "vLLM idle": lambda n: f"INFO 07-21 14:31:{n + 10} Avg generation throughput: 0.0 tokens/s, Running: {n} reqs\n",
    "HTTP log": lambda n: f'192.0.2.1 - - [14/Mar/2025 10:21:{n + 10}] "GET /metrics HTTP/1.1" 200 {n}00\n',
    "a stack dump": lambda n: f'  File "/app/train.py", line {n} in train_step\n',
}


@pytest.mark.parametrize("before", ["", TRAINED], ids=["at start-up", "in training"])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_advances(name, before):
    reader = reader_after(before)
    seen = []
    for n in range(1, 13):
        reader.feed(HEALTHY[name](n).encode())
        reader.flush()
        seen.append(reader.reading.advances)
    assert seen == sorted(set(seen))


@pytest.mark.parametrize("name", HUNG)
def test_a_hung_job_does_not(name):
    reader = reader_after(TRAINED + "".join(HUNG[name](n) for n in range(1, 5)))
    settled = reader.reading.advances
    for n in range(5, 20):
        reader.feed(HUNG[name](n).encode())
        reader.flush()
    assert reader.reading.advances == settled


def test_bare_numbers_are_followed_only_where_there_is_nothing_better():
    bare = "".join(f"{n} 0.41{n}\n" for n in range(20, 25))
    assert (read(bare).step, read(bare).signal) == (24, "the first number on each line")
    assert read(TRAINED + bare) == read(TRAINED)


def test_a_rank_one_step_behind_never_advances_it():
    assert read(TRAINED + "step 9/100 loss 2.9\nstep 10/100 loss 2.10\n" * 5) == read(TRAINED)


@pytest.mark.parametrize(
    "line",
    [
        "step 3",
        "step 3/20",
        "Step: 3",
        "iter 3",
        "global_step=3",
        "step 3 t=1.2",
        "step 3 ms/batch 41",
        "rank 0 step 3 done",
    ],
)
def test_the_first_line_is_enough(line):
    reading = read(line + "\n")
    assert (reading.step, reading.position, reading.phase, reading.advances) == (3, 3, "training", 1)


@pytest.mark.parametrize(
    ("first", "again"),
    [
        (range(1, 11), range(1, 11)),
        (range(1, 4), range(1, 4)),
        (range(3), range(3)),
        (range(10, 110, 10), range(10, 110, 10)),
    ],
)
def test_a_counter_that_starts_again_advances_at_every_step(first, again):
    reader = reader_after("".join(f"step {step}\n" for step in first))
    for step in [*again] * 3:
        before = reader.reading.advances
        reader.feed(f"step {step}\n".encode())
        assert (reader.reading.step, reader.reading.advances) == (step, before + 1)


def test_workers_that_resume_from_a_checkpoint_are_followed_from_their_second_step():
    log = "".join(f"step {step}/100\n" for step in [*range(1, 61), 51])
    reading = read(log + "step 52/100\n")
    assert (reading.step, reading.position, reading.resets) == (52, 52, False)
    assert reading.advances > read(log).advances


def test_each_new_evaluation_or_save_bar_advances():
    reader = reader_after(TRAINED)
    for value in [0, 1] * 4:
        before = reader.reading.advances
        reader.feed(bar(value, 1, "Writing model shards").encode())
        assert reader.reading.advances == before + 1


@pytest.mark.parametrize(
    "stage", [lambda n: f"step {n}/50 loss 0.{n}\n", lambda n: f"iter {n} loss 0.{n}\n", lambda n: bar(n, 50, "Train")]
)
def test_a_second_stage_becomes_the_step(stage):
    assert read(TRAINED + "".join(map(stage, range(6)))).step == 5


def test_ranks_that_print_in_bursts_are_one_counter():
    log = "".join(f"[rank{rank}]: step {step}\n" for rank in (0, 1) for step in range(1, 21))
    assert (read(log).position, read(log).resets) == (20, False)
