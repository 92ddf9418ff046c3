"""Training Medusa and EAGLE heads."""
