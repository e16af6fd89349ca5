"""Memory of a process and its descendants, seen from outside."""

import contextlib
from pathlib import Path

import psutil


def process_tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def tree_megabytes(pid: int) -> float:
    """The tree's proportional set size (PSS), as if nothing else were running.

    Plain PSS would split a library's pages among all the contenders that have it loaded. So
    mapped files count once, as the most that any one process of the tree holds.
    """
    own, files = 0, 0
    for process in process_tree(pid):
        with contextlib.suppress(OSError, KeyError, psutil.Error):  # It has just exited.
            its_own, its_files = _own_and_file_bytes(process)
            own, files = own + its_own, max(files, its_files)
    return (own + files) / 1e6


def heap_bytes() -> int:
    """What this process holds, leaving out mapped files."""
    return _own_and_file_bytes(psutil.Process())[0]


def _own_and_file_bytes(process: psutil.Process) -> tuple[int, int]:
    if not psutil.LINUX:
        return process.memory_info().rss, 0  # Only Linux tells which pages are shared.
    shares = _sizes(process.pid, "smaps_rollup")
    return shares["Pss_Anon"] + shares["Pss_Shmem"], _sizes(process.pid, "status")["RssFile"]


def _sizes(pid: int, name: str) -> dict[str, int]:
    lines = (line.split() for line in Path(f"/proc/{pid}/{name}").read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) * 1024 for words in lines if words[-1] == "kB"}
