import pytest

from lanewise.errors import ModelFormatError
from lanewise.formats.onnx import writing
from lanewise.formats.onnx.wire import Message
from lanewise.graph.source import Source, contents


def fields(data):
    items = Message(data).fields.items()
    return {number: [v if isinstance(v, int) else bytes(contents(v)) for v in values] for number, values in items}


def test_fields_may_cross_the_windows_of_a_file():
    source = Source()
    for length in range(2015, 2050):
        given = {1: bytes(length), 1 << 20: 1 << 62, 2: b"short", 3: bytes(range(256)) * 20, 4: 300}
        content = b"".join(writing.message(*given.items()))
        assert fields(source.hold(content)) == {number: [value] for number, value in given.items()}
        for cut in 1, 100:
            with pytest.raises(ModelFormatError, match="cut short"):
                fields(source.hold(content[:-cut]))
