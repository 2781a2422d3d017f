"""The trainers, one for each objective. `config/recipes.py` describes the objectives."""
