"""Anthropic's Messages routes."""
