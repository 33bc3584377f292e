"""Conversations: prompts going in, and grammars and parsers for what comes out."""
