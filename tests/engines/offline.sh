# shellcheck shell=bash
# Keeps the engines to loopback, and quiet.
export HF_HUB_OFFLINE=1 TQDM_DISABLE=1 GLOO_SOCKET_IFNAME=lo
export SGLANG_HOST_IP=127.0.0.1 VLLM_HOST_IP=127.0.0.1 VLLM_NO_USAGE_STATS=1
