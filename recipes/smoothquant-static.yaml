# INT8 weights and activations, with one calibrated activation scale for each site.
format_version: 1
scheme:
  bits: 8
  activations: static
passes:
  - compensate
  - smoothquant
  - gptq
