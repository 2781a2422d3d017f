"""Step 1 of 3: finds the sources that --data names, and reads their bytes as records."""
