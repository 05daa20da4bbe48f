# vLLM and SGLang need a later torch than the producers', so only run.sh tests their adapters.
set(run ${CMAKE_CURRENT_SOURCE_DIR}/pinned.sh ${PROJECT_BINARY_DIR})
billfish_add_batch(lmdeploy ${run} --labels=-gpu test_lmdeploy test_lmdeploy_v4 LABELS engines)
billfish_add_batch(lmdeploy_on_gpu ${run} --labels=gpu test_lmdeploy test_lmdeploy_v4 LABELS engines gpu)
# These two start the engine themselves, and must not find the adapter already enabled.
billfish_add_batch(lmdeploy_triton ${run} --labels=-gpu test_triton LABELS engines)
billfish_add_batch(lmdeploy_server_on_gpu ${run} --labels=gpu test_server LABELS engines gpu)
