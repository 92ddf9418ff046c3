# FP8 (E4M3) weights and activations, with an activation scale for each token.
format_version: 1
scheme:
  bits: 8
  type: float
  activations: dynamic
passes:
  - gptq
