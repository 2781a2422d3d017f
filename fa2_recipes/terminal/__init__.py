"""What a command shows its user: messages, tables and progress. Needs no torch."""
