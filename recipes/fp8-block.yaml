# FP8 (E4M3) with a scale for each 128 by 128 weights, and for every 128 of a token's inputs.
format_version: 1
scheme:
  bits: 8
  type: float
  group_size: block
  activations: dynamic
passes:
  - gptq
