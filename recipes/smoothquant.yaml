# INT8 weights and activations, with an activation scale for each token.
format_version: 1
scheme:
  bits: 8
  activations: dynamic
passes:
  - compensate
  - smoothquant
  - gptq
