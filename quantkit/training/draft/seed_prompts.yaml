# What a model is asked, so that draft heads can learn from its replies. All model-written.
#
# Heads are only as general as these are varied. A prompt is a template with a filler in place of
# {}. Unless that makes a whole sentence, the model finishes the user's turn itself, with up to
# `user_tokens` tokens. `weight` is how often a kind is drawn.

- kind: topics
  weight: 0.24
  user_tokens: 0
  templates: [
    "Tell me about {}.", "Explain {} in simple terms.", "What should a beginner know about {}?",
    "Why should anyone care about {}?", "List five facts about {}.", "Write a short essay on {}.",
    "What are some common mistakes people make about {}?", "Give me a brief history of {}.",
    "How would you teach {} to a child?", "What are the pros and cons of {}?",
    "Write a poem about {}.", "Outline a presentation on {}.",
    "Can you give me an overview of {}, with examples?", "Write a blog post about {}.",
    "Make a one-week study plan for {}.", "Write a quiz on {}.",
    "I'm curious about {}. Where do I start?", "What is the science behind {}?",
    "Write a dialogue in which two friends discuss {}.", "Describe the key ideas of {}.",
  ]
  fillers: [
    "photosynthesis", "inflation", "the Roman Empire", "black holes", "vaccines", "climate change",
    "jazz", "volcanoes", "machine learning", "compound interest", "the water cycle", "democracy",
    "sleep", "chess", "DNA", "the French Revolution", "electric cars", "coral reefs", "meditation",
    "earthquakes", "the stock market", "encryption", "gravity", "ancient Egypt", "bees",
    "social media", "nutrition", "solar panels", "the internet", "evolution", "Shakespeare",
    "antibiotics", "remote work", "recycling", "the Moon", "probability", "copyright",
    "the immune system", "football", "photography", "gardening", "taxes", "the Cold War",
    "databases", "memory", "magnets", "baking bread", "public speaking", "ocean tides", "dinosaurs",
    "supply and demand", "calculus", "cloud computing", "anxiety", "the printing press",
    "rainforests", "airplanes", "Stoic philosophy", "coffee", "video games", "marathon training",
    "electricity", "learning a language", "mortgages", "migration of birds", "the human heart",
    "Impressionist painting", "computer networks", "job interviews", "thunderstorms",
    "quantum mechanics", "the Industrial Revolution", "parenting", "marketing", "robots",
    "sound waves", "yoga", "version control", "time management", "Mars", "chemical reactions",
    "Greek myths", "human rights", "cats", "compilers", "statistics", "world trade", "architecture",
    "friendship", "glaciers", "nuclear power", "films", "operating systems", "customer service",
    "first aid", "the Silk Road", "online privacy", "geometry", "dogs", "project management",
    "playing the guitar", "wildlife conservation", "a small business", "the seasons",
  ]

- kind: letters and stories
  weight: 0.12
  user_tokens: 32
  templates: [
    "Write an email to {} to", "Draft a formal letter to {} about", "Write a story about {} who",
    "Tell me a tale in which {}", "Write a friendly message to {} explaining that",
    "Write the opening scene of a novel where {}", "How should I tell {} that",
  ]
  fillers: [
    "a nurse", "my manager", "an old sailor", "a new customer", "my neighbor", "a young inventor",
    "a teacher", "a detective", "my grandmother", "a farmer", "a colleague", "an astronaut",
    "a shy student", "a chef", "a supplier", "my best friend", "a musician", "a librarian",
    "a retired soldier", "a shop owner",
  ]

- kind: travel
  weight: 0.04
  user_tokens: 32
  templates: [
    "Plan a weekend in {}.", "What should I see and eat in {}?", "Suggest an itinerary for {} with",
    "What is {} known for?", "I am moving to {}. What do I need to know?",
  ]
  fillers: [
    "Tokyo", "Peru", "Rome", "Kenya", "New York", "Iceland", "Mumbai", "Sydney", "Paris", "Morocco",
    "Vancouver", "Berlin", "Thailand", "Mexico City", "Scotland", "Istanbul",
  ]

- kind: programs
  weight: 0.14
  user_tokens: 32
  templates: [
    "Write a {} function that", "Write a {} program to", "Implement a class in {} that",
    "In {}, how do I", "Create a {} script that", "Write unit tests in {} for a function that",
    "Show me, with comments, {} code that",
  ]
  fillers: [
    "Python", "Python", "Python", "Python", "Python", "Python", "Python", "JavaScript",
    "JavaScript", "Java", "C++", "Go", "Rust", "Bash",
  ]

- kind: questions
  weight: 0.2
  user_tokens: 32
  templates: [
    "Why do", "Why is", "How does", "How can I", "What is the difference between", "Compare",
    "Who was", "What are the best ways to", "Explain how", "What happens when",
    "Give me a recipe for", "Should I", "I need some advice. My", "Give me a list of",
    "Help me plan", "Is it true that", "Suggest some", "What are the main", "Describe",
    "Can you help me", "Write a", "Create a", "Translate into French:", "Using SQL, find",
    "Design a database table for", "Write a product description for", "Hi!",
  ]

- kind: arithmetic
  weight: 0.08
  user_tokens: 64
  templates: [
    "Solve this step by step.", "A shop sells", "A car travels", "Find the value of",
    "Calculate the", "What is the probability that", "A rectangle has", "Maria has",
    "Solve the equation", "If a worker",
  ]

- kind: editing
  weight: 0.14
  user_tokens: 80
  templates: [
    "Summarize this passage:\n\n", "Rewrite this email so that it is more formal:\n\nHi",
    "Correct the grammar of this paragraph:\n\nLast",
    "Proofread this text and give it back in full:\n\nThe", "Make this more concise:\n\nIn",
    "Extract the names, places and dates from this text as JSON:\n\nOn",
    "Read the passage and answer the question.\n\nPassage:",
    "Add comments to this code:\n\n```python\ndef", "Find and fix the bug:\n\n```python\ndef",
    "Add type hints to this code:\n\n```python\nclass",
    "Refactor this function:\n\n```javascript\nfunction", "Explain what this code does:\n\n```",
  ]

- kind: anything
  weight: 0.04
  user_tokens: 80
  templates: [
    "",
  ]
