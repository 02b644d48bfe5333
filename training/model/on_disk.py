"""Lets ordinary model code build, load and save a model that is larger than the process's memory.

Large tensors are put into mapped files, so the kernel holds only the part that is being worked on. The code that runs
is the same as without this, and so are its random numbers and the resulting bits.
"""

import mmap
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

LARGE_BYTES = 1 << 20
# Each mapping keeps a file open, so many tensors share one. A file takes space only where it is filled.
FILE_BYTES = 1 << 32
RELEASE_SECONDS = 0.01


class _OnDisk(TorchFunctionMode):
    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder, self._lock = folder, threading.Lock()
        self._addresses: WeakKeyDictionary[mmap.mmap, range] = WeakKeyDictionary()
        self._file: Any = None
        self._mapping: Any = b""
        self._used = 0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **keywords or {})
        if not _is_large(result) or self._holds(result):
            return result
        # Only a tensor that nobody else refers to can move. One that was just read from a file counts as such.
        given = {_address(leaf) for leaf in tree_leaves((arguments, keywords)) if _is_plain(leaf)}
        is_from_file = function is Tensor.to and not result.untyped_storage().resizable()
        if _address(result) in given and not is_from_file:
            return result
        moved = self._allocate(result.nbytes).view(result.dtype).view(result.shape)
        return moved if function in (torch.empty, torch.empty_like) else moved.copy_(result)

    def release_pages(self) -> None:
        """What is touched again comes back from the kernel's cache or from the file."""
        with self._lock:
            for mapping in self._addresses:
                mapping.madvise(mmap.MADV_DONTNEED)

    def close(self) -> None:
        """A file has no name, and disappears with the last tensor in it."""
        if self._file:
            self._file.close()
        self._mapping = b""

    def _holds(self, tensor: Tensor) -> bool:
        with self._lock:
            return any(_address(tensor) in addresses for addresses in self._addresses.values())

    def _allocate(self, size: int) -> Tensor:
        if self._used + size > len(self._mapping):
            self.close()
            self._file, self._used = tempfile.TemporaryFile(dir=self._folder), 0  # noqa: SIM115
            self._file.truncate(max(size, FILE_BYTES))
            self._mapping = mmap.mmap(self._file.fileno(), 0)
            start = torch.frombuffer(self._mapping, dtype=torch.uint8).data_ptr()
            with self._lock:
                self._addresses[self._mapping] = range(start, start + len(self._mapping))
        os.posix_fallocate(self._file.fileno(), self._used, size)  # a full disk is an error here, and a crash later
        offset, self._used = self._used, self._used + size + -size % mmap.PAGESIZE
        return torch.frombuffer(self._mapping, dtype=torch.uint8, count=size, offset=offset)


@contextmanager
def large_tensors_on_disk(folder: Path | None) -> Iterator[None]:
    """They stay usable after the block. Without a folder, the system's temporary one is taken."""
    mode, done = _OnDisk(folder), threading.Event()

    def keep_releasing() -> None:  # a thread, because safetensors writes a whole model in one call
        while not done.wait(RELEASE_SECONDS):
            mode.release_pages()

    with ExitStack() as stack:
        # transformers would otherwise read ahead without a limit.
        stack.enter_context(mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
        stack.callback(mode.close)
        stack.callback(done.set)
        threading.Thread(target=keep_releasing, daemon=True).start()
        with mode:
            yield


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.is_cpu and value.layout == torch.strided


def _is_large(value: Any) -> bool:
    return _is_plain(value) and value.nbytes >= LARGE_BYTES and value.is_contiguous() and not value.requires_grad


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
