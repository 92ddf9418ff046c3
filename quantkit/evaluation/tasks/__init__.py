"""lm-eval's tasks on quantkit's engine. Only `loading` and `model` need lm-eval to be imported."""
