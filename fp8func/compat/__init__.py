"""Every use of a private torch API, each with the reason that no public one will do.

A name that a later torch lacks breaks only what needs it, when it is used, and says so.
"""

from fp8func.compat.autograd import (
    AccumulateGrad,
    after_backward,
    backward_id,
    eager_apply,
    function_of,
    has_gradient_hooks,
    has_node_hooks,
    has_post_hooks,
    has_saved_tensor_hooks,
    is_tracked,
    keeps_graph,
    note_post_hooks,
    pack_hook,
    refuse_saved_tensor_hooks,
    run_accumulation_hooks,
    running_node,
    saved_tensor_hook,
    set_accumulation_hook,
    will_accumulate,
    will_run,
)
from fp8func.compat.collectives import all_gather_rows, all_reduce_max, group_name, group_ranks, reduce_scatter_rows
from fp8func.compat.hooks import call_with_hooks, has_only_fsdp_hooks, is_checkpoint_hook, is_sharding_hook
from fp8func.compat.launching import (
    assert_async,
    copy_all_,
    current_device,
    empty_on_current_gpu,
    raw_stream,
    scaled_mm,
    triton_arguments,
    triton_launcher,
    unsafe_view,
    zero_all_,
)
from fp8func.compat.lookup import Missing, private
from fp8func.compat.modules import (
    REPLICATE,
    children,
    has_hooks,
    hooks_after_forward,
    is_compiled,
    is_replica,
    own_tensors,
    set_members,
    set_unsaved_parameters,
    unsaved_names,
)
from fp8func.compat.tensors import (
    PLAIN_TYPES,
    has_memory,
    hide_from_fsdp1,
    is_direct,
    is_plain,
    is_symbolic,
    jagged_like,
    layout_test,
    named_arguments,
    no_torch_function,
    own_version,
    refuse_memory_access,
    versions,
    was_sent_by_fsdp1,
    wrapper_subclass,
    written_arguments,
)
from fp8func.compat.tracing import (
    DispatchMode,
    concrete,
    count_transforms,
    forward_mode_depth,
    has_memory_budget,
    in_transform,
    in_vmap,
    is_eager,
    is_exporting,
    is_faked,
    is_intercepted,
    is_legacy_batched,
    is_outermost,
    is_traced,
    may_mutate,
    outside_transforms,
    pytree,
    uncompiled,
    without_dispatch_modes,
    wrap_traced,
)
