"""Step 2 of 3: finds the role of each column in a record, and reads its messages."""
