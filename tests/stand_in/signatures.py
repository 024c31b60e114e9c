"""Checks calls against the installed CuPy's signatures."""

import functools
import inspect
import operator
import re

_TYPED = re.compile(r"(?<=[(,]) *(unsigned int|intptr_t|size_t|int|str|tuple|bool) (\w+)")
_KINDS = {"str": (str, type(None)), "tuple": (tuple, type(None)), "bool": object}


def like(real):
    """Decorates a function, a method or a class's `__init__` that stands in for `real`."""
    signature, kinds = _signature_of(real)

    def decorate(own):
        skipped = int(own.__name__ == "__init__")
        unknown = set(list(inspect.signature(own).parameters)[skipped:]) - set(signature.parameters)
        assert not unknown, f"{real} has no parameters {unknown}"

        @functools.wraps(own)
        def checked(*arguments, **named):
            for name, value in signature.bind(*arguments[skipped:], **named).arguments.items():
                _check(name, kinds.get(name, "bool"), value)
            return own(*arguments, **named)

        return checked

    return decorate


def _signature_of(real):
    try:
        return inspect.signature(real), {}
    except (TypeError, ValueError):  # Cython puts it, with its C types, in the docstring.
        line = real.__doc__.splitlines()[0]
    parameters, scope = line[line.index("(") : line.rindex(")") + 1], {}
    exec("def function" + _TYPED.sub(r"\2", parameters) + ": pass", scope)
    return inspect.signature(scope["function"]), {n: kind for kind, n in _TYPED.findall(parameters)}


def _check(name, kind, value):
    if kind in _KINDS:
        if not isinstance(value, _KINDS[kind]):
            raise TypeError(f"{name} must be a {kind}, not {value!r}")
    elif operator.index(value) < 0 and kind in ("size_t", "unsigned int"):
        raise OverflowError(f"{name} must not be negative")
