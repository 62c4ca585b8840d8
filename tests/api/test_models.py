import pytest

import lanewise as lw


@pytest.mark.parametrize("content", [b"", b"This is no model, whatever its name says."])
def test_a_file_that_is_no_model_is_refused(content, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(content)
    for model in (path, str(path), content):
        with pytest.raises(lw.ModelFormatError):
            lw.load(model, backends=["reference"])
