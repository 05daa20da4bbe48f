"""The Triton kernels that a server of DeepSeek-V4 still launches.

test_triton.py compiles them for each card, and test_server.py checks that a real server launches no other.
"""

EXPECTED = {
    "_add_kernel",  # LMDeploy's check of its environment
    "_copy_cache_blocks_kernel",  # the prefix cache
    "_fill_graph_common_inputs_kernel",
    "_multinomial_sampling_kernel",
    "apply_token_bitmask_inplace_kernel",  # xgrammar, for response_format
}
