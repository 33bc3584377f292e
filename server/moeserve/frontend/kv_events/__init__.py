"""Tells routers which prefixes this server has, so that they can send each prompt where it will hit."""
