"""Call syntaxes: the ways in which models write tool calls as text."""
