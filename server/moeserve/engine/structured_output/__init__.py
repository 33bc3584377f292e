"""Token masks for grammars and thinking budgets."""
