"""Other hardware, as far as `support` can tell."""

import contextlib
from unittest import mock

from fp8func import tracing
from fp8func.ops import support, verify
from fp8func.ops.support import Hardware


def nvidia(*capability, cuda=(13, 0), triton=True, torch=support.TESTED_TORCH, triton_release=support.TESTED_TRITON):
    return Hardware("cuda", capability, cuda, triton, torch, triton_release)


def forget():
    """As in a new process."""
    for cache in (
        support.is_native,
        support.uses_cutlass,
        support.is_untested,
        support.has_triton,
        support.has_gluon,
        support._warn_once,
    ):
        cache.cache_clear()
    tracing.forget()
    verify.outcomes.clear()
    verify.postponed.clear()


@contextlib.contextmanager
def pretending(found, kind="cpu", checks=True):
    """Devices of this kind seem to be this hardware."""
    real = support.hardware
    with contextlib.ExitStack() as stack:
        stack.callback(forget)
        stack.enter_context(mock.patch.object(support, "hardware", lambda d: found if d.type == kind else real(d)))
        if not checks:
            stack.enter_context(mock.patch.object(verify, "is_due", lambda device: False))
        forget()
        yield
