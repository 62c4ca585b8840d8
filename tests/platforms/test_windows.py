"""What only Windows does, or does in its own way."""

import ctypes
import itertools
import os
import shutil
import struct
import subprocess
import sys
import threading

import numpy as np
import pytest

import lanewise as lw
from lanewise import drafts, settings
from lanewise.formats.files import write_atomically
from lanewise.graph import source
from lanewise.graph.files import beside
from lanewise.simd import host
from lanewise.simd.memory import stack_array
from lanewise.simd.types import i64
from tests.export import graphs
from tests.model_cache.loads import answer, is_mapped, layer
from tests.simd.harness import build

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows; `make test-windows` has Wine")


def test_memory_is_the_machines():
    kilobytes = ctypes.c_uint64()
    assert ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kilobytes))
    assert kilobytes.value << 9 < settings.memory_bytes() <= kilobytes.value << 10


def test_a_jobs_limits_count(monkeypatch):
    """Wine keeps no limits of jobs, so the answers are written here, at the offsets of the Windows SDK."""

    def answer(_, topic, buffer, size, __):
        assert size == {9: 144, 15: 8}[topic]
        if topic == 9:
            struct.pack_into("<I", buffer, 16, 0x200)
            struct.pack_into("<QQ", buffer, 112, 1 << 20, 300 << 20)
        else:
            struct.pack_into("<II", buffer, 0, 5, 1)
        return 1

    monkeypatch.delenv("LANEWISE_THREADS", raising=False)
    monkeypatch.setattr(settings.windows._kernel32, "QueryInformationJobObject", answer)
    assert (settings.memory_bytes(), settings.default_threads()) == (300 << 20, 1)


def test_affinity_counts():
    script = """
import ctypes
from lanewise import settings
assert ctypes.windll.kernel32.SetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.c_size_t(1))
print(settings.default_threads())
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "LANEWISE_THREADS": ""}) == b"1\r\n"
    )


def test_a_kernel_may_have_a_frame_of_many_pages():
    """A new thread's stack has few pages yet, and the kernel touches its frame's far end first."""
    count = 40_000

    def body(k, result):
        numbers = stack_array(k, i64, count)
        for index in k.loop(0, count):
            numbers[index] = index
        result[0] = numbers[result[0]]

    result = np.array([count - 7])
    (thread := threading.Thread(target=build(host.current(), body, [i64]), args=[result])).start()
    thread.join()
    assert result == count - 7


def test_an_export_is_a_coff_object_that_calls_no_library(tmp_path):
    """`_fltused` only tells a linker that floats are used."""
    code = lw.export(graphs.network(), tmp_path / "net")[0].read_bytes()
    machine, table, count = struct.unpack_from("<H6xII", code)
    records, symbols = struct.iter_unpack("<8s4xh3xB", code[table:][: 18 * count]), {}
    for name, section, auxiliaries in records:
        symbols[name.rstrip(b"\0")] = section
        list(itertools.islice(records, auxiliaries))
    assert machine in (0x8664, 0xAA64) and symbols[b"net_run"] and symbols[b"__chkstk"]
    assert {name for name, section in symbols.items() if not section} <= {b"_fltused"}


@pytest.mark.parametrize("location", ["C:weights", r"Q:\weights", r"\weights", "/weights", r"..\weights"])
def test_external_data_stays_in_the_models_folder(location, tmp_path):
    with pytest.raises(lw.ModelFormatError, match="must lie in the model's folder"):
        beside(str(tmp_path / "model.onnx"), location)


@pytest.mark.parametrize("cache", [False, True])
def test_the_files_of_a_loaded_model_can_be_deleted(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(source, "HELD_BYTES", 0)
    runtime = lw.load(layer(tmp_path / "модель 模型", external=True), threads=1, cache=cache)
    expected = answer(runtime)
    assert is_mapped(runtime) == cache
    shutil.rmtree(tmp_path)
    assert answer(runtime) == expected


def test_a_process_waits_for_its_turn(tmp_path):
    order = []

    def follow():
        with drafts.advisory_lock(tmp_path / "lock"):
            order.append("second")

    with drafts.advisory_lock(tmp_path / "lock"):
        (follower := threading.Thread(target=follow)).start()
        follower.join(0.2)
        order.append("first")
    follower.join()
    assert order == ["first", "second"] and not os.listdir(tmp_path)


def test_saving_waits_for_a_reader_but_not_for_good(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with path.open("rb") as reader:
        with pytest.raises(lw.InvalidParameterError, match="cannot write the file"):
            write_atomically(path, [b"new"])
        assert (reader.read(), os.listdir(tmp_path)) == (b"old", ["file"])
        threading.Timer(0.05, reader.close).start()
        write_atomically(path, [b"new\r\n\x1a\n"])
    assert path.read_bytes() == b"new\r\n\x1a\n"
