"""One model on several ranks. A single process imports none of this."""
