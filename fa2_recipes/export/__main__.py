from fa2_recipes import cli
from fa2_recipes.export import Config, main

cli.run(main, Config)
