"""TEMPORARY: names of the old sizes, for code that has not been ported to `Dim` yet. Delete with its last user."""

from lanewise.graph.dims import OPAQUE, Dim, surely

SIZE_FUNCTIONS = {}
Terms = frozenset


class _Meta(type):
    def __instancecheck__(cls, other):
        return isinstance(other, Dim)

    def __call__(cls):
        return Dim.new(OPAQUE)


class Unknown(metaclass=_Meta):
    pass


def size_function(name):
    def enter(function):
        SIZE_FUNCTIONS[name] = function
        return function

    return enter


def computed(function, *arguments):
    return function(*arguments)


def derived(value, *sources):
    return value


def is_size(number):
    return surely(number >= 0)


def evaluate(size, known):
    raise NotImplementedError
