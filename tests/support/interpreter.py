"""Spares Triton's interpreter work that it repeats to no effect. Kernels compute the same."""

import dataclasses
import functools
import inspect

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def quicken():
    # Overflow checks feed assertions that run only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    _patch_less()
    _remember_types()
    _shift_bfloat16()


def _patch_less():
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

    builtins = functools.cache(lambda owner: [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)])

    def patch_builtins(owner, builder, scope):
        for name in builtins(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, builder, scope)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    if hasattr(interpreter, "_LangPatchScope"):
        interpreter._patch_builtin = patch_builtins


def _remember_types():
    """Every operation works out its result's type and shape anew, which takes longer than computing it."""
    numpy_type, known = interpreter._get_np_dtype, {}

    def known_numpy_type(kind):
        name = kind.scalar.name if isinstance(kind, tl.dtype) and not kind.scalar.is_ptr() else None
        if name is None or name not in known:
            known[name] = numpy_type(kind)
        return known[name]

    interpreter._get_np_dtype = known_numpy_type
    make_type, make_tensor, types, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def known_type(self, element, shape):
        sizes = [size.value if type(size) is tl.constexpr else size for size in shape]
        key = element.name, type(shape), *sizes, *map(type, sizes)
        if key not in types:
            make_type(self, element, shape)
            types[key] = vars(self)
        self.__dict__ = types[key]

    def known_tensor(self, handle, kind):
        if kind.name not in tensors:
            make_tensor(self, None, kind)
            tensors[kind.name] = dict(vars(self))
        self.__dict__ = tensors[kind.name] | {"handle": handle}

    tl.block_type.__init__, tl.tensor.__init__ = known_type, known_tensor


def _shift_bfloat16():
    """Its casts to and from float32 truncate. Subnormals go the long way, which has its own ideas about them."""
    convert = interpreter._convert_float

    def shift(numbers, source, target, rounding):
        if rounding is None and {source.name, target.name} == {"bf16", "fp32"}:
            widens = source.name == "bf16"
            bits = numbers.view(np.uint16).astype(np.uint32) << 16 if widens else numbers.view(np.uint32)
            if not ((bits & 0x7FFFFFFF) - 1 < 0x7FFFFF).any():
                return bits if widens else (bits >> 16).astype(np.uint16)
        return convert(numbers, source, target, rounding)

    interpreter._convert_float = shift
