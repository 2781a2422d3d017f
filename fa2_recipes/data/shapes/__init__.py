"""The shapes of the rows that a trainer gets. Each is one file, from a row's columns to its token ids."""

from typing import Any

from fa2_recipes.data.shapes.chats import Chats
from fa2_recipes.data.shapes.labelled import Labelled
from fa2_recipes.data.shapes.lessons import Lessons
from fa2_recipes.data.shapes.paired import Pairs
from fa2_recipes.data.shapes.prompts import Prompts
from fa2_recipes.data.shapes.shape import Shape

SHAPES: dict[str, type[Shape[Any]]] = {shape.task: shape for shape in (Chats, Pairs, Labelled, Prompts, Lessons)}
