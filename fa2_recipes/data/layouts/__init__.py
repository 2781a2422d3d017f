"""Step 2 of 3: reads a record of any layout as a chat, a preference pair or raw text."""
