"""Reading the data that users bring, and drawing samples from it."""
