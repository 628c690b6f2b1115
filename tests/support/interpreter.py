"""Spares Triton's interpreter work that it repeats to no effect. Kernels compute the same."""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter


def quicken():
    # Overflow checks feed assertions that run only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    @functools.cache
    def languages(function):
        return frozenset(each for each in (tl, tl.core) if any(each is seen for seen in function.__globals__.values()))

    def patch_once(function):
        """It swaps the language's functions for interpreted ones, at every call within a kernel."""
        if languages(function) not in patched:
            patched.add(languages(function))
            return patch(function)
        return None

    def launch_afresh(*arguments, **named):
        patched.clear()
        return launch(*arguments, **named)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    numpy_type, known = interpreter._get_np_dtype, {}

    def known_numpy_type(kind):
        name = kind.scalar.name if isinstance(kind, tl.dtype) and not kind.scalar.is_ptr() else None
        if name is None or name not in known:
            known[name] = numpy_type(kind)
        return known[name]

    interpreter._get_np_dtype = known_numpy_type
