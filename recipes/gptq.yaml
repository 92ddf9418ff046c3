# GPTQ in activation order, on groups that are fixed beforehand.
format_version: 1
scheme:
  bits: 4
  symmetric: false
  group_size: auto
passes:
  - gptq:
      damping: 0.01
      act_order: true
