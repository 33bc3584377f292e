"""How the server's processes find each other, and what they say."""
