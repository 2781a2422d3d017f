"""Opens a stored run or an adapter as the model that was trained."""
