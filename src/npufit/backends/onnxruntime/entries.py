"""The session entries that `--vendor-option` sets. onnxruntime ignores one that it lacks."""

import difflib
from collections.abc import Iterable

from npufit import progress
from npufit.errors import NpufitError, choices

_FAMILIES = ("ep.", "mlas.", "optimization.", "session.")
# Those of onnxruntime 1.24's C interface. A later release may have more.
_ENTRIES = """
    mlas.enable_gemm_fastmath_arm64_bfloat16 mlas.use_lut_gemm
    optimization.disable_specified_optimizers optimization.enable_cast_chain_elimination
    optimization.enable_gelu_approximation optimization.enable_memory_probe_recompute_config
    optimization.memory_optimizer_config optimization.minimal_build_optimizations
    session.allow_released_opsets_only session.collect_node_memory_stats_to_file
    session.debug_layout_transformation session.disable_aot_function_inlining
    session.disable_cpu_ep_fallback session.disable_double_qdq_remover session.disable_model_compile
    session.disable_prepacking session.disable_quant_qdq session.dynamic_block_base
    session.enable_quant_qdq_cleanup session.fail_on_suboptimal_compiled_model
    session.force_spinning_stop session.graph_optimizations_loop_level
    session.inter_op.allow_spinning session.intra_op.allow_spinning
    session.intra_op_thread_affinities session.load_model_format
    session.model_external_initializers_file_folder_path session.node_partition_config_file
    session.optimized_model_external_initializers_file_name
    session.optimized_model_external_initializers_min_size_in_bytes
    session.qdq_matmulnbits_accuracy_level session.qdqisint8allowed
    session.record_ep_graph_assignment_info session.resource_cuda_partitioning_settings
    session.save_external_prepacked_constant_initializers session.save_model_format
    session.set_denormal_as_zero session.strict_shape_type_inference
    session.use_device_allocator_for_initializers session.use_env_allocators
    session.use_ort_model_bytes_directly session.use_ort_model_bytes_for_initializers
    session.x64quantprecision
"""
_NEARLY_THE_SAME = 0.9


def require_session_entries(keys: Iterable[str]) -> None:
    known = _ENTRIES.split()
    for key in sorted({*keys} - {*known}):
        misspelt = difflib.get_close_matches(key, known, cutoff=_NEARLY_THE_SAME)
        if misspelt or not key.startswith(_FAMILIES):
            raise NpufitError(
                f"--vendor-option: onnxruntime has no session entry {key!r}. "
                + choices(key, [entry for entry in known if entry.startswith("session.")], most=4)
            )
        progress.announce(f"npufit does not know {key!r}; onnxruntime ignores it if it is misspelt")
