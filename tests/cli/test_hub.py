import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

ADDRESS = "hf://owner/name@v1/onnx/model.onnx"


@pytest.fixture
def fetched(command, monkeypatch):
    """Serves the folder "remote" as the Hub's library does: through links, unless it is given a folder."""
    calls = []

    def hf_hub_download(repository, name, revision, local_dir):
        calls.append((repository, revision, name))
        source, copy = Path("remote", name).resolve(strict=True), Path(local_dir or "snapshot", name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy) if local_dir else copy.symlink_to(source)
        return str(copy)

    hub = SimpleNamespace(hf_hub_download=hf_hub_download, cached_assets_path=lambda *_: Path("assets"))
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    Path("remote/onnx").mkdir(parents=True)
    return calls


def publish(location):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2]) for name in "xy")
    weights = numpy_helper.from_array(np.float32([1, 2]), "w")
    model = helper.make_model(helper.make_graph([helper.make_node("Add", "xw", "y")], "add", [x], [y], [weights]))
    model.opset_import[0].version = 17
    onnx.save(
        model, "remote/onnx/model.onnx", save_as_external_data=bool(location), location=location, size_threshold=0
    )


@pytest.mark.parametrize("location", [None, "model.onnx_data", "w" * 130])
def test_a_model_comes_with_its_external_data(command, fetched, location):
    publish(location)
    Path("x.txt").write_text("10 20")
    assert command.outputs("x.txt", model=ADDRESS)["y"].tolist() == [11, 22]
    assert set(fetched) == {("owner/name", "v1", f"onnx/{name}") for name in ("model.onnx", location) if name}


def test_a_location_left_on_an_inline_tensor_is_not_fetched(command, fetched):
    publish(None)
    model = onnx.load("remote/onnx/model.onnx")
    model.graph.initializer[0].external_data.add(key="location", value="stale.bin")
    onnx.save(model, "remote/onnx/model.onnx")
    Path("x.txt").write_text("10 20")
    assert command.outputs("x.txt", model=ADDRESS)["y"].tolist() == [11, 22]
    assert len(fetched) == 1


def test_external_data_outside_the_folder_is_not_fetched(command, fetched):
    publish("__.data")
    model = Path("remote/onnx/model.onnx")
    model.write_bytes(model.read_bytes().replace(b"__.data", b"../data"))
    assert "must lie in the model's folder" in command.fails("info", model=ADDRESS)
    assert len(fetched) == 1


def test_refusals(command, fetched, monkeypatch):
    assert "hf://owner/name/file" in command.fails("info", model="hf://owner/name")
    assert "cannot get onnx/model.onnx of owner/name" in command.fails("info", model=ADDRESS)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install '.[hub]'" in command.fails("info", model=ADDRESS)
