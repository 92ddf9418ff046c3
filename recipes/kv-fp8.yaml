# Calibrated scales for an FP8 KV cache. The weights stay as they are.
format_version: 1
kv_cache: fp8
