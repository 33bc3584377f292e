"""Decides what each step computes, in tokens, pages and slots. It never sees a tensor."""
