"""Small logs, and what the reader makes of them."""

from stallwatch.progress.reader import ProgressReader


def bar(value, total, label="", postfix="", nested=False):
    """One drawing of a tqdm bar that does a step in two seconds."""
    clock = f"{value // 30:02}:{value * 2 % 60:02}<10:00,  2.00s/it" if value else "00:00<?, ?it/s"
    drawn = f"\r{label}{label and ': '}{100 * value // total:3}%|██   | {value}/{total} [{clock}{postfix}]"
    return f"\n{drawn}\x1b[A" if nested else drawn


def reader_after(text, patterns=()):
    reader = ProgressReader(patterns)
    reader.feed(text.encode())
    reader.flush()
    return reader


def read(text, patterns=()):
    return reader_after(text, patterns).reading
