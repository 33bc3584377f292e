"""The sublayers that mix tokens: each kind of attention, and the gated delta net."""
