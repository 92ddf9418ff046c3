# The method of int4 with one-sided rounding, which takes no gradients.
format_version: 1
scheme:
  bits: 4
  symmetric: false
  group_size: auto
passes:
  - compensate
  - equalize
  - clip
  - gptq
