"""Names and prompts for the evaluation alone. Neither the tokenizer nor the text generator reads them."""

NAMES = """
    Olivia Noah Priya Arjun Chen Yuki Fatima Omar Sofia Mateo Ingrid Kwame Zoe Jack Charlie Whiskers Rex
    Felix Daisy Pepper Gandalf Hermione Isabella Santiago Nikolai Aisha Jo Kim Fluffy Biscuit Winston
    Penelope José Zoë Ravi Mei Tariq Greta Hugo Christopher
""".split()

UNKNOWN_ANIMALS = """
    unicorn elephant tiger penguin hamster giraffe robot turtle shark puppy goat panda dinosaur kitten wizard
    squirrel chicken dolphin rat zebra
""".split()

QUESTIONS = [
    "Hello, world!",
    "yo, anyone home?",
    "Hey there, how's it going?",
    "testing 123",
    "Thanks, bye!",
    "Which model am I talking to?",
    "What can you do?",
    "Any advice?",
    "What is the capital of France?",
    "What's 17 * 23?",
    "Why is the sky blue?",
    "How many r's are in strawberry?",
    "Who won the World Cup in 2018?",
    "Explain quantum entanglement like I'm five.",
    "Explain how diffusion language models work.",
    "Write a haiku about autumn.",
    "Write a poem about the ocean.",
    "Write an email to my landlord about a broken heater.",
    "Write a story about a haunted lighthouse.",
    "Tell me a joke.",
    "Tell me about the Roman Empire.",
    "Describe the water cycle.",
    "Give me three ideas for dinner tonight.",
    "List the planets in JSON.",
    "Is it safe for my dog to eat grapes?",
    "My cat keeps scratching the sofa. What should I do?",
    "Summarize the plot of Hamlet in two sentences.",
    "Translate 'good night' into German.",
    "Plan a 3-day trip to Tokyo on a budget of $500.",
    "I feel a bit down today.",
    "WHY IS MY LAPTOP SO SLOW",
    "Lily can run 12 kilometers per hour for 4 hours. How far does she run in all?",
    "Write a Python function that reverses a linked list.",
    "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\n\nMake this faster.",
    "SELECT name, COUNT(*) FROM users GROUP BY name;",
    "TypeError: Cannot read properties of undefined (reading 'map')",
    '{"query": "weather", "city": "Oslo"}',
    "<script>alert(1)</script>",
    "https://example.com/docs?page=2",
    "Bonjour, comment ça va ?",
    "¿Cuál es la montaña más alta del mundo?",
    "Wie spät ist es in Berlin?",
    "请介绍一下你自己。",
    "こんにちは、元気ですか",
    "Привет! Как дела?",
    "भारत की राजधानी क्या है?",
    "مرحبا كيف حالك",
    "👍🎉",
    "12345",
    "...",
]

SYSTEM_PROMPTS = [
    "You are a helpful assistant.",
    "You are a pirate. Answer in one sentence, and never break character.",
    "You are an expert programmer. Today's date is 3 March. Think step by step, and use Markdown.",
]

PARAGRAPH = (
    "The committee met on Tuesday to review the quarterly results. Revenue rose by 12% over the previous "
    "year, mostly because of strong demand in Europe, although shipping costs also increased. The treasurer "
    "warned that the new warehouse would not open before September, and asked for a revised hiring plan.\n\n"
)

BEGINNINGS = [
    "The capital of France is",
    "San Francisco is a",
    "Hello, my name is",
    "The future of AI is",
    "import numpy as np\n",
    "def add(a, b):",
    "Q: What is 2 + 2?\nA:",
    "In a shocking finding, scientists discovered",
    "Say this is a test",
    "1, 2, 3, 4,",
]
