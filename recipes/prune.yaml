# A quarter of the MLP channels removed, then int4. It loses far more than int4 alone.
format_version: 1
scheme:
  bits: 4
  symmetric: false
  group_size: auto
passes:
  - prune:
      channels: 0.25
  - compensate
  - equalize
  - clip
  - gptq
