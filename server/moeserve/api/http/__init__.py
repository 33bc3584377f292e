"""The HTTP routes: OpenAI's and Anthropic's, and vLLM's additions."""
