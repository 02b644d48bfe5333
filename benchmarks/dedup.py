"""Finding near copies: the speed beside datatrove's MinHash, and the memory of a job at ten times the input.

python -m benchmarks.data corpus FOLDER... --out corpus.jsonl
pip install --target peer "xxhash<4" orjson       # what datatrove 0.10 needs for this
PYTHONPATH=peer python -m benchmarks.dedup corpus.jsonl
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from training.data.curation.duplicates import SurveyedPiece, find_duplicates
from training.data.curation.signatures import survey_signatures
from training.data.reading.files import DataFile
from training.data.reading.pieces import cut
from training.settings.curation import Dedup
from training.settings.data import Source

COPIED_EVERY = 10


def survey(file: Path) -> None:
    source = Source(path=str(file))
    [piece] = cut(source, [DataFile(path=str(file), size=file.stat().st_size, sha256="")], 1 << 62)
    survey_signatures(piece, source, 0, Dedup(), file.parent)


def search(file: Path) -> int:
    find_duplicates([SurveyedPiece(signatures=file.parent, filtered=None)], Dedup(), 0, 1, file.parent)
    return len(np.load(file.parent / "duplicates.npy"))


def by_datatrove(file: Path) -> tuple[int, float]:
    """Its three steps up to the list of what to remove, at its defaults. The time is without loading its tokenizer."""
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.utils.logging import logger

    logger.remove()
    signatures, buckets, removed = (str(file.parent / name) for name in ("theirs", "buckets", "removed"))
    first, count = minhash.MinhashDedupSignature(signatures), minhash.MinhashConfig().num_buckets
    first.get_shingles("one two three four five six")
    started = time.process_time()
    first.run(JsonlReader(str(file.parent), glob_pattern=file.name).run())
    for bucket in range(count):
        minhash.MinhashDedupBuckets(signatures, buckets).run(rank=bucket, world_size=count)
    minhash.MinhashDedupCluster(buckets, removed).run()
    return sum(each.stat().st_size for each in Path(removed).glob("*.remove")) // 4, time.process_time() - started


def _measured(job: Callable[[Path], Any], file: Path) -> tuple[Any, float, float]:
    started, result = time.process_time(), job(file)
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return result, time.process_time() - started, int(peak.split()[1]) / 1024


def in_a_new_process(job: Callable[[Path], Any], file: Path) -> tuple[Any, float, float]:
    """Its result, CPU-seconds and peak MiB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, job, file).result()


def main(corpus: Path) -> None:
    lines, peaks = corpus.read_bytes().splitlines(keepends=True), []
    for own in (lines[: len(lines) // 10], lines):
        with tempfile.TemporaryDirectory() as folder:
            size = (file := Path(folder, "text.jsonl")).write_bytes(b"".join(own + own[::COPIED_EVERY])) / 1e6
            (_, surveying, first_peak), (found, searching, second_peak) = (
                in_a_new_process(job, file) for job in (survey, search)
            )
            peaks.append(np.array([first_peak, second_peak]))
            speed, planted = size / (surveying + searching), len(own[::COPIED_EVERY])
            print(
                f"{size:.0f} MB, {planted:,} copies planted: {found:,} found, {speed:.2f} MB/s, MiB {peaks[-1].round()}"
            )
            if own is not lines:
                theirs, seconds = in_a_new_process(by_datatrove, file)[0]
                print(
                    f"datatrove: {theirs:,} found, {size / seconds:.2f} MB/s, a ratio of {speed * seconds / size:.1f}"
                )
    print(f"At ten times the input, the survey and the search take {(peaks[1] / peaks[0]).round(2)} times the memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    main(parser.parse_args().corpus)
