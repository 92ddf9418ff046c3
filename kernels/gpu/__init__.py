"""The Triton back end, for NVIDIA GPUs. Nothing else imports Triton."""
