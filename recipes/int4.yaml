# The default: the 4-bit method that loses least.
format_version: 1
scheme:
  bits: 4
  symmetric: false
  group_size: auto
passes:
  - compensate
  - equalize:
      refine: true
  - clip
  - two_sided
