"""Intrinsics for routines written in Numba. Addresses are plain integers, so no routine touches a reference count."""

import ctypes
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from llvmlite import binding, ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from .records import layout

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_TARGET = binding.get_process_triple()  # It differs from the machine's where Windows on Arm runs an x86 Python.
_X86, _ARM = _TARGET.startswith("x86_64"), _TARGET.startswith(("aarch64", "arm64"))
REGISTER_CLASS = "v" if _X86 else "w" if _ARM else None  # LLVM's, for vectors.
_WINDOWS = sys.platform == "win32"
_WINDOWS_TIMERS = "QueryPerformanceCounter", "QueryPerformanceFrequency"
_CLOCK = 8 if sys.platform == "darwin" else 1  # CLOCK_UPTIME_RAW on macOS, and CLOCK_MONOTONIC on Linux.


def external(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call a function of LLVM or of the C library."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def call_with(builder: Any, code: Any, values: Any) -> None:
    """Emit a call of a routine, which takes the address of its arguments."""
    target = builder.inttoptr(code, ir.FunctionType(ir.VoidType(), [I64]).as_pointer())
    builder.call(target, [builder.ptrtoint(cgutils.alloca_once_value(builder, values), I64)])


def _on_integers(count: int) -> Callable[[Callable[..., Any]], Any]:
    """Make an intrinsic from a function of an IR builder and up to three integers."""

    def define(emit: Callable[..., Any]) -> Any:
        def typed(*kinds: Any) -> Any:
            def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
                return emit(builder, *args) or I64(0)

            return types.int64(*[types.int64] * len(kinds)), codegen

        shapes: list[Callable[..., Any]] = [
            lambda typing: typed(),
            lambda typing, a: typed(a),
            lambda typing, a, b: typed(a, b),
            lambda typing, a, b, c: typed(a, b, c),
        ]
        return intrinsic(shapes[count])

    return define


def _system_call(count: int, posix: tuple[Any, ...], windows: tuple[Any, ...]) -> Any:
    """Make an intrinsic that calls this system's function, given as its name and any constant last arguments."""
    name, *constants = windows if _WINDOWS else posix

    def emit(builder: Any, *args: Any) -> None:
        external(builder, name, I32, *args, *map(I64, constants))

    return _on_integers(count)(emit)


# Each takes the address of a mutex or a condition variable, which 64 bytes hold on any system. `wait` takes both.
_SYSTEM_CALLS = {
    "yield_core": (0, ("sched_yield",), ("SwitchToThread",)),
    "init_mutex": (1, ("pthread_mutex_init", 0), ("InitializeSRWLock",)),
    "lock": (1, ("pthread_mutex_lock",), ("AcquireSRWLockExclusive",)),
    "unlock": (1, ("pthread_mutex_unlock",), ("ReleaseSRWLockExclusive",)),
    "init_condition": (1, ("pthread_cond_init", 0), ("InitializeConditionVariable",)),
    "wait": (2, ("pthread_cond_wait",), ("SleepConditionVariableSRW", 0xFFFFFFFF, 0)),  # With no time limit.
    "wake_all": (1, ("pthread_cond_broadcast",), ("WakeAllConditionVariable",)),
}
system: Any = ModuleType("system")  # Numba can look into a module.
vars(system).update({name: _system_call(*each) for name, each in _SYSTEM_CALLS.items()})

if sys.platform == "win32":  # Windows has no one table of a process's symbols, so LLVM is told which are meant.
    for _name in *(windows[0] for _, _, windows in _SYSTEM_CALLS.values()), *_WINDOWS_TIMERS:
        binding.add_symbol(_name, ctypes.cast(ctypes.windll.kernel32[_name], ctypes.c_void_p).value)


def _cast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.inttoptr(args[0], context.get_value_type(signature.return_type))


@intrinsic
def words(typing: Any, address: Any) -> Any:
    """View an address as an array of 64-bit integers."""
    return types.CPointer(types.int64)(types.int64), _cast


@intrinsic
def view(typing: Any, address: Any, kind: Any) -> Any:
    """View an address as a record, if `kind` is a record class, or as numbers, if it is a NumPy dtype."""
    is_record = isinstance(kind, types.NamedTupleClass)
    result = from_dtype(layout(kind.instance_class)) if is_record else types.CPointer(kind.dtype)
    return result(types.int64, kind), _cast


@intrinsic
def entry(typing: Any, table: Any, index: Any, kind: Any) -> Any:
    """View one record of the table at an address."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        offset = builder.mul(args[1], I64(signature.return_type.size))
        return _cast(context, builder, signature, [builder.add(args[0], offset)])

    return from_dtype(layout(kind.instance_class))(types.int64, types.int64, kind), codegen


def _is_words(kind: Any) -> bool:
    return all(map(_is_words, kind)) if isinstance(kind, types.BaseTuple) else types.unliteral(kind) == types.int64


@intrinsic
def call(typing: Any, code: Any, arguments: Any) -> Any:
    """Call the routine at an address with a record of arguments. It fails to compile unless each is an int64."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        call_with(builder, *args)

    return (types.void(types.int64, arguments), codegen) if _is_words(arguments) else None


@_on_integers(2)
def fetch_add(builder: Any, address: Any, amount: Any) -> Any:
    """Add to a word atomically, and return its old value."""
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "seq_cst")


@_on_integers(1)
def acquire(builder: Any, address: Any) -> Any:
    """Load a word atomically, after every earlier `fetch_add`. On Arm, a mere acquiring load may overtake one."""
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "seq_cst", 8)


@_on_integers(0)
def pause(builder: Any) -> None:
    """Tell the CPU that this is a spin loop."""
    if _X86:
        external(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif _ARM:  # Its `yield` takes no time, so a spin would be over before the next launch could start.
        external(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@_on_integers(0)
def nanoseconds(builder: Any) -> Any:
    """Read the clock of `time.perf_counter`, in nanoseconds."""
    slot = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
    if _WINDOWS:
        for i, name in enumerate(_WINDOWS_TIMERS):
            external(builder, name, I32, cgutils.gep_inbounds(builder, slot, 0, i))
        ticks, rate = cgutils.unpack_tuple(builder, builder.load(slot))
        seconds = builder.udiv(ticks, rate)
        rest = builder.udiv(builder.mul(builder.urem(ticks, rate), I64(10**9)), rate)
    else:
        external(builder, "clock_gettime", I32, I32(_CLOCK), slot)
        seconds, rest = cgutils.unpack_tuple(builder, builder.load(slot))
    return builder.add(builder.mul(seconds, I64(10**9)), rest)


@_on_integers(1)
def exchange_float_mode(builder: Any, mode: Any) -> Any:
    """Set x86's floating-point control register, and return its old value. Other CPUs need no such care."""
    if not _X86:
        return mode
    slot = cgutils.alloca_once(builder, I32)
    external(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(slot, I8.as_pointer()))
    old = builder.load(slot)
    builder.store(builder.trunc(mode, I32), slot)
    external(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(slot, I8.as_pointer()))
    return builder.zext(old, I64)


@_on_integers(3)
def move(builder: Any, target: Any, source: Any, size: Any) -> None:
    """Copy `size` bytes between stretches that do not overlap."""
    cgutils.raw_memcpy(builder, *(builder.inttoptr(at, I8.as_pointer()) for at in (target, source)), size, 1)


@_on_integers(2)
def clear(builder: Any, target: Any, size: Any) -> None:
    """Set `size` bytes to zero."""
    cgutils.memset(builder, builder.inttoptr(target, I8.as_pointer()), size, 0)
