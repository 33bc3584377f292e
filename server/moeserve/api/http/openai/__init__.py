"""OpenAI's routes, with the fields that vLLM adds to them."""
