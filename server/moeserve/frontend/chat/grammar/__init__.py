"""From schemas, patterns and tool choices to grammars that a rank can follow."""
