# vLLM and SGLang need a later torch than the producers', so only run.sh tests their adapters.
# Each file has a process of its own, since LMDeploy keeps global state, such as the warm-ups of every layer built.
set(run ${CMAKE_CURRENT_SOURCE_DIR}/pinned.sh ${PROJECT_BINARY_DIR})
foreach(name lmdeploy lmdeploy_v4)
  billfish_add_batch(${name} ${run} --labels=-gpu test_${name} LABELS engines)
  billfish_add_batch(${name}_on_gpu ${run} --labels=gpu test_${name} LABELS engines gpu)
endforeach()
billfish_add_batch(lmdeploy_triton ${run} --labels=-gpu test_triton LABELS engines)
billfish_add_batch(lmdeploy_server_on_gpu ${run} --labels=gpu test_server LABELS engines gpu)
