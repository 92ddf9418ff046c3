# The first words of the text that a model writes for its own calibration. All model-written.
#
# A quantizer protects what it is shown, so these cover every kind of text that a model may meet.
# They are short, which leaves the content to the model. `weight` is a kind's fraction of the
# samples, and a `chat` prompt starts a user's turn: after an empty one, the model writes the
# question too. Any change here, even of order, changes the checkpoint that a seed gives.

- kind: reference
  weight: 0.34
  chat: false
  prompts: [
    "The Battle of", "The siege began in", "John", "Early life and career\n\nBorn in",
    "He was elected to", "She published her first", "The album was recorded",
    "The song peaked at number", "The film was directed by", "In the episode,",
    "Critical reception\n\nReviewers", "The game was developed by", "The species is found in",
    "The genus was first described", "The river rises in", "The town lies",
    "According to the 2010 census,", "The church was built in", "The ship was launched on",
    "The regiment was formed in", "During the Second World War,", "By the late 12th century,",
    "After the death of King", "The dynasty ruled", "The club finished the season",
    "He made his debut against", "The railway opened in", "The road runs north from",
    "The earthquake struck", "The storm", "In 1887,", "On 14 March 1962,",
    "The company was founded in", "The poem", "Historians have argued that", "The treaty",
    "The compound is", "The star", "Archaeologists excavated", "The Supreme Court held that",
  ]

- kind: chat
  weight: 0.24
  chat: true
  prompts: [
    "", "", "", "", "", "", "Explain why", "Write a Python function that",
    "Summarize this passage:\n\n", "What is the difference between", "Solve this step by step.",
    "Write a short story about", "I need some advice. My", "Rewrite this email so that", "Who was",
    "Translate into", "Why does this code fail?\n\n```", "Give me a list of",
  ]

- kind: code
  weight: 0.22
  chat: false
  prompts: [
    "import os\nimport sys\n", "def", "class", "from typing import", "    def __init__(self,",
    "        if not self.", "\"\"\"Utilities for", "#!/usr/bin/env python3\n",
    "import numpy as np\n", "    # Check whether", "        for key, value in",
    "            raise ValueError(", "def test_", "#include <", "public class", "export function",
    "package main\n", "pub fn", "#!/bin/bash\n", "SELECT", "{\n  \"", "<div class=", "version:",
    "## Installation\n",
  ]

- kind: prose
  weight: 0.14
  chat: false
  prompts: [
    "The", "In", "A", "When", "It", "Chapter 1\n\n", "\"I", "LONDON -",
    "Police said on Tuesday that", "Shares fell", "Abstract\n\nWe", "Patients with",
    "Last weekend we", "Ingredients:\n", "Dear", "This Agreement", "Theorem 2. Let $",
    "Question: A shop sells", "| Year |", "Posted by",
  ]

- kind: other languages
  weight: 0.06
  chat: false
  prompts: [
    "La ciudad de", "Die Geschichte der", "Le gouvernement a", "中国的", "Nel corso del",
    "O presidente da", "История города", "日本の", "Het is een", "한국의", "في عام", "भारत में",
  ]
